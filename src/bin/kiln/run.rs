//! `kiln run`: one reply, or a chat.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use tensorkiln::engine::{Chat, Engine, Error, Reason, Request, Tokenizer};
use tensorkiln::ir::language::{Limits, Sampling};

use crate::arguments::{DeviceArgs, count};
use crate::{input, text};

const EXAMPLES: &str = "\
Sampling follows the advice in the model's files. Without any, it is
--temp 0.7 --top-k 40 --top-p 0.95 --min-p 0.05.

Examples:
  kiln run HuggingFaceTB/SmolLM2-135M-Instruct -p \"What is the capital of France?\"
  kiln run model.gguf --raw -p \"Once upon a time\" -n 100 --temp 0
  kiln run model.gguf --system \"Answer in French.\"";

const SAMPLING: Sampling = Sampling {
    temperature: 0.7,
    top_k: 40,
    top_p: 0.95,
    min_p: 0.05,
    repetition_penalty: 1.0,
};

/// Stream a model's reply to a prompt, or chat with it
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a folder of safetensors, a Hugging Face name or a .kiln file
    model: String,
    /// The prompt. Without one, each line of standard input is a turn of a chat
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a file
    #[arg(short, long, conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// The most tokens in a reply [default: until the model ends it]
    #[arg(short = 'n', long, value_name = "N", value_parser = count(u32::MAX.into()))]
    max_tokens: Option<usize>,
    /// End the reply before this text. It may be repeated
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// The temperature. 0 always takes the most likely token
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
    /// Draw from this many of the most likely tokens; 0 for all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the most likely tokens that hold this much of the probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Draw from the tokens at least this likely, relative to the best
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, makes tokens that have been seen less likely
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f32>,
    /// Make the reply repeatable
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result<()> {
    let file = args.file.as_deref().map(|file| input::text(Some(file)));
    let prompt = file.transpose()?.or(args.prompt.clone());
    let source = args.device.open(&args.model)?;
    let context = args.device.context(&source)?;
    let mut chat = Chat::default();
    if let Some(system) = &args.system {
        chat.push("system", system);
    }
    // A prompt that may be too long is measured first, so that it is refused without a compile.
    let mut early = None;
    if let Some(prompt) = prompt.as_ref().filter(|prompt| prompt.len() > context) {
        let tokenizer = early.insert(text::tokenizer(&source)?);
        let tokens = args.request(&chat, prompt, tokenizer)?.prompt.len();
        anyhow::ensure!(tokens <= context, Error::TooLong { tokens, context });
    }
    let tokenizer = || early.map_or_else(|| text::tokenizer(&source), Ok);
    let load = || args.device.load(&source, &Limits::new(context, 1));
    let engine = text::engine(context, load, tokenizer)?;
    if !args.raw && engine.tokenizer().config().template.is_none() {
        tracing::warn!("this model has no chat template, so it continues the text as --raw does");
    }
    match prompt {
        Some(prompt) => args.turn(&mut chat, &prompt, &engine),
        None => args.converse(&mut chat, &engine),
    }
}

impl Args {
    fn converse(&self, chat: &mut Chat, engine: &Engine) -> Result<()> {
        let interactive = io::stdin().is_terminal();
        let mut lines = io::stdin().lines();
        loop {
            if interactive {
                eprint!("> ");
            }
            let Some(line) = lines.next().transpose().context("standard input")? else {
                return Ok(());
            };
            let line = line.trim_start_matches('\u{feff}');
            if line.trim().is_empty() {
                continue;
            }
            match self.turn(chat, line, engine) {
                // One message that does not fit should not cost the user the whole chat.
                Err(error) if interactive && error.is::<Error>() => eprintln!("error: {error}"),
                other => other?,
            }
        }
    }

    /// Prints the reply to `prompt`, and adds the two to `chat`.
    fn turn(&self, chat: &mut Chat, prompt: &str, engine: &Engine) -> Result<()> {
        let (mut out, mut reply, mut end) = (io::stdout(), String::new(), None);
        for chunk in engine.submit(self.request(chat, prompt, engine.tokenizer())?)? {
            let chunk = chunk?;
            out.write_all(chunk.text.as_bytes())?;
            out.flush()?;
            reply += &chunk.text;
            end = chunk.end;
        }
        writeln!(out)?;
        if end.is_some_and(|end| end.reason == Reason::Context) {
            let context = engine.context();
            tracing::warn!("the reply filled the context of {context} tokens (see --context)");
        }
        chat.push("user", prompt);
        chat.push("assistant", &reply);
        Ok(())
    }

    fn request(&self, chat: &Chat, prompt: &str, tokenizer: &Tokenizer) -> Result<Request> {
        let config = tokenizer.config();
        let request = if self.raw || (config.template.is_none() && self.system.is_none()) {
            Request::text(prompt, tokenizer)?
        } else {
            let mut chat = chat.clone();
            chat.push("user", prompt);
            chat.request(tokenizer)?
        };
        let advice = config.sampling.unwrap_or(SAMPLING);
        Ok(Request {
            max_tokens: self.max_tokens.unwrap_or(usize::MAX),
            sampling: Sampling {
                temperature: self.temp.unwrap_or(advice.temperature),
                top_k: self.top_k.unwrap_or(advice.top_k),
                top_p: self.top_p.unwrap_or(advice.top_p),
                min_p: self.min_p.unwrap_or(advice.min_p),
                repetition_penalty: self.repetition_penalty.unwrap_or(advice.repetition_penalty),
            },
            seed: self.seed,
            stop_strings: self.stop.clone(),
            ..request
        })
    }
}
