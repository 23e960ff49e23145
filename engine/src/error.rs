//! What can go wrong in generating text.

/// A request that is refused, or that fails.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A prompt does not fit in the context.
    #[error("the prompt has {tokens} tokens, but the context holds {context}")]
    TooLong {
        /// The prompt's length.
        tokens: usize,
        /// The context's.
        context: usize,
    },
    /// A request makes no sense, for this reason.
    #[error("{0}")]
    Request(String),
    /// The chat template is broken, or refuses the chat.
    #[error("the chat template: {0}")]
    Template(String),
    /// The tokenizer is broken.
    #[error("the tokenizer: {0}")]
    Tokenizer(String),
    /// The model cannot generate text, for this reason.
    #[error("{0}")]
    Model(String),
    /// A step failed.
    #[error(transparent)]
    Runtime(#[from] tensorkiln_runtime::Error),
    /// The engine was dropped before the reply ended.
    #[error("the engine has stopped")]
    Stopped,
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Refuses a request unless `holds`.
pub(crate) fn require(holds: bool, reason: &str) -> Result<()> {
    holds
        .then_some(())
        .ok_or_else(|| Error::Request(reason.into()))
}
