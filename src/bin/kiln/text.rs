//! What the commands that handle text share.

use anyhow::{Context, Result, anyhow};
use tensorkiln::engine::{Batch, Engine, Tokenizer};
use tensorkiln::{Executable, Source};

/// The tokenizer of `source`.
pub fn tokenizer(source: &Source) -> Result<Tokenizer> {
    let text = source.text()?;
    let text = text.with_context(|| format!("{} has no tokenizer", source.name()))?;
    Ok(Tokenizer::new(text)?)
}

/// Runs `load` while another thread runs `tokenizer`, and starts an engine on the two.
pub fn engine(
    context: usize,
    load: impl FnOnce() -> Result<Executable>,
    tokenizer: impl FnOnce() -> Result<Tokenizer> + Send,
) -> Result<Engine> {
    std::thread::scope(|scope| {
        let building = scope.spawn(tokenizer);
        let mut model = load()?.context()?;
        // Time that would be spent waiting brings the weights into memory.
        if !building.is_finished() {
            let mut batch = Batch::new(&mut model)?;
            batch.push(&[0], 0, &[0], 0, 1);
            batch.run(false)?;
        }
        let tokenizer = building
            .join()
            .map_err(|_| anyhow!("the tokenizer failed"))??;
        Ok(Engine::new(model, tokenizer, context)?)
    })
}
