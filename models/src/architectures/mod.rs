//! The architectures: a file for each family, and a row here for each name.

mod bert;
mod deepseek;
mod gemma;
mod gpt2;
mod gpt_oss;
mod llama;
mod mamba;
mod nemotron;
mod qwen35;
mod resnet;
mod rwkv;
mod vit;
pub(crate) mod whisper;

use tensorkiln_ir::Tensor;

use crate::blocks::{Scope, Step};
use crate::folder::Import;
use crate::{Error, Result};

/// Builds the final hidden states of a step's tokens.
pub(crate) type Layers = for<'g> fn(&Scope<'_, 'g>, &Step<'g>) -> Result<Tensor<'g>>;

/// What a model does, with the function that builds it.
#[derive(Clone, Copy)]
pub(crate) enum Body {
    /// Predicts the next token.
    Decoder(Layers),
    /// Reads a whole text at once.
    Encoder(Layers),
    /// Gives the logits of an image's classes.
    Classifier(for<'g> fn(&Scope<'_, 'g>, Tensor<'g>) -> Result<Tensor<'g>>),
    /// Turns speech into text, with two graphs.
    Transcriber,
}

pub(crate) struct Architecture {
    /// Its name in GGUF.
    pub name: &'static str,
    /// Its names in `config.json`.
    model_types: &'static [&'static str],
    /// Restates a folder in GGUF's terms.
    pub import: fn(&mut Import) -> Result<()>,
    pub body: Body,
}

const fn row(
    name: &'static str,
    model_types: &'static [&'static str],
    import: fn(&mut Import) -> Result<()>,
    body: Body,
) -> Architecture {
    Architecture {
        name,
        model_types,
        import,
        body,
    }
}

const LLAMA: Body = Body::Decoder(llama::layers);
const DEEPSEEK: Body = Body::Decoder(deepseek::layers);
const MAMBA: Body = Body::Decoder(mamba::layers);
const NEMOTRON: Body = Body::Decoder(nemotron::layers);
const QWEN35: Body = Body::Decoder(qwen35::layers);
const RWKV: Body = Body::Decoder(rwkv::layers);
const GEMMA: Body = Body::Decoder(gemma::layers);

#[rustfmt::skip]
const ARCHITECTURES: &[Architecture] = &[
    row("llama", &["llama", "mistral", "mixtral"], llama::import, LLAMA),
    row("mistral3", &["ministral3"], llama::import, LLAMA),
    row("qwen2", &["qwen2"], llama::import, LLAMA),
    row("qwen3", &["qwen3"], llama::import, LLAMA),
    row("qwen3moe", &["qwen3_moe"], llama::import, LLAMA),
    row("phi3", &["phi3"], llama::import, LLAMA),
    row("gemma2", &["gemma2"], gemma::import, GEMMA),
    row("gemma3", &["gemma3_text"], gemma::import, GEMMA),
    row("deepseek2", &["deepseek_v2", "deepseek_v3"], deepseek::import, DEEPSEEK),
    row("mistral4", &["mistral4"], deepseek::import, DEEPSEEK),
    row("gpt-oss", &["gpt_oss"], gpt_oss::import, Body::Decoder(gpt_oss::layers)),
    row("mamba", &["mamba", "falcon_mamba"], mamba::import, MAMBA),
    row("mamba2", &["mamba2"], mamba::import, MAMBA),
    row("nemotron_h", &["nemotron_h"], nemotron::import, NEMOTRON),
    row("nemotron_h_moe", &[], nemotron::import, NEMOTRON),
    row("qwen35", &["qwen3_5_text"], qwen35::import, QWEN35),
    row("qwen35moe", &["qwen3_5_moe_text"], qwen35::import, QWEN35),
    row("rwkv6", &["rwkv6"], rwkv::import, RWKV),
    row("rwkv7", &["rwkv7"], rwkv::import, RWKV),
    row("gpt2", &["gpt2"], gpt2::import, Body::Decoder(gpt2::layers)),
    row("bert", &["bert"], bert::import, Body::Encoder(bert::layers)),
    row("vit", &["vit"], vit::import, Body::Classifier(vit::logits)),
    row("resnet", &["resnet"], resnet::import, Body::Classifier(resnet::logits)),
    row("whisper", &["whisper"], whisper::import, Body::Transcriber),
];

impl Architecture {
    /// The architecture with this name in GGUF.
    pub fn named(name: &str) -> Result<&'static Self> {
        Self::find(name, |row| row.name == name)
    }

    /// The architecture with this name in `config.json`.
    pub fn of_model_type(name: &str) -> Result<&'static Self> {
        Self::find(name, |row| row.model_types.contains(&name))
    }

    fn find(name: &str, matches: impl Fn(&&Self) -> bool) -> Result<&'static Self> {
        ARCHITECTURES.iter().find(matches).ok_or_else(|| {
            let known: Vec<&str> = ARCHITECTURES.iter().map(|row| row.name).collect();
            let known = known.join(", ");
            Error::Invalid(format!(
                "the architecture `{name}` is not supported; these are: {known}"
            ))
        })
    }
}
