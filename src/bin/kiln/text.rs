//! What the commands that handle text share.

use anyhow::{Context, Result, anyhow};
use tensorkiln::Source;
use tensorkiln::engine::{Batch, Engine, Tokenizer};
use tensorkiln::ir::language::Limits;

use crate::arguments::DeviceArgs;

/// The tokenizer of `source`.
pub fn tokenizer(source: &Source) -> Result<Tokenizer> {
    let text = source.text()?;
    let text = text.with_context(|| format!("{} has no tokenizer", source.name()))?;
    Ok(Tokenizer::new(text)?)
}

/// Loads a model while another thread runs `tokenizer`, and starts an engine on the two.
pub fn engine(
    device: &DeviceArgs,
    source: &Source,
    limits: &Limits,
    tokenizer: impl FnOnce() -> Result<Tokenizer> + Send,
) -> Result<Engine> {
    std::thread::scope(|scope| {
        let building = scope.spawn(tokenizer);
        let mut model = device.load(source, limits)?.context()?;
        // Time that would be spent waiting brings the weights into memory.
        if !building.is_finished() {
            let mut batch = Batch::new(&mut model)?;
            batch.push(&[0], 0, &[0], 0, 1);
            batch.run(false)?;
        }
        let tokenizer = building
            .join()
            .map_err(|_| anyhow!("the tokenizer failed"))??;
        Ok(Engine::new(model, tokenizer, limits.context)?)
    })
}
