//! Streams a language model's reply.
//!
//!     cargo run --release --example generate -- HuggingFaceTB/SmolLM2-135M-Instruct "Hello!"

use tensorkiln::engine::{Chat, Engine, Tokenizer};
use tensorkiln::ir::language::Limits;
use tensorkiln::{Cache, Loader, Source};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, prompt] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: generate MODEL PROMPT".into());
    };
    let source = Source::open(model)?;
    let limits = Limits::new(source.context_for(None)?, 1);
    let loader = Loader {
        cache: Cache::from_environment()?,
        ..Loader::default()
    };
    let executable = loader.load(&source, &limits, &Default::default())?;
    let tokenizer = Tokenizer::new(source.text()?.ok_or("the model has no tokenizer")?)?;
    let engine = Engine::new(executable.context()?, tokenizer, limits.context)?;

    let mut request = Chat::user(prompt).request(engine.tokenizer())?;
    (request.max_tokens, request.sampling.temperature) = (64, 0.0);
    for chunk in engine.submit(request)? {
        print!("{}", chunk?.text);
    }
    println!();
    Ok(())
}
