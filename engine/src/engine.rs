//! The scheduler's thread, and the handles that other threads hold.

use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll};
use std::thread::JoinHandle;

use llguidance::ParserFactory;
use tensorkiln_ir::language::PAGE;
use tensorkiln_runtime::Context;
use tokio::sync::{mpsc as reply, watch};

use crate::scheduler::Scheduler;
use crate::sequence::{Sequence, is_last};
use crate::{Batch, Chunk, Error, Metrics, Request, Result, Tokenizer, grammar};

/// Generates text for any number of threads at once. Their requests share each step of the model,
/// and the pages of the prefixes that they have in common.
pub struct Engine {
    tokenizer: Arc<Tokenizer>,
    context: usize,
    vocabulary: usize,
    grammars: OnceLock<Result<ParserFactory>>,
    metrics: watch::Receiver<Metrics>,
    // Dropped in this order: the thread ends once the queue has closed.
    queue: mpsc::Sender<Sequence>,
    _thread: Joined,
}

struct Joined(Option<JoinHandle<Result<()>>>);

impl Drop for Joined {
    fn drop(&mut self) {
        // Replies have been told of any failure.
        self.0.take().map(JoinHandle::join);
    }
}

impl Engine {
    /// Starts a thread that runs `model`. A sequence has at most `context` positions, or fewer if
    /// the model was compiled for fewer.
    pub fn new(mut model: Context, tokenizer: Tokenizer, context: usize) -> Result<Self> {
        let batch = Batch::new(&mut model)?;
        let (limits, vocabulary) = (batch.limits(), batch.vocabulary());
        let context = context.min(limits.context).min(limits.pages * PAGE);
        let tokenizer = Arc::new(tokenizer);
        let (queue, requests) = mpsc::channel();
        let (report, metrics) = watch::channel(Metrics {
            pages: limits.pages,
            ..Metrics::default()
        });
        let shared = tokenizer.clone();
        let thread = std::thread::spawn(move || {
            let mut scheduler = Scheduler::new(Batch::new(&mut model)?, &shared, context);
            loop {
                let next = match scheduler.is_idle() {
                    true => requests.recv().map_err(TryRecvError::from),
                    false => requests.try_recv(),
                };
                match next {
                    Ok(sequence) => scheduler.waiting.push_back(sequence),
                    Err(TryRecvError::Empty) => scheduler.step(|now| _ = report.send(now)),
                    Err(TryRecvError::Disconnected) => return Ok(()),
                }
            }
        });
        let (grammars, _thread) = (OnceLock::new(), Joined(Some(thread)));
        Ok(Engine {
            tokenizer,
            context,
            vocabulary,
            grammars,
            metrics,
            queue,
            _thread,
        })
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The most tokens in a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Its state after the last step.
    pub fn metrics(&self) -> Metrics {
        *self.metrics.borrow()
    }

    /// Refuses a request that is too long or makes no sense.
    pub fn check(&self, request: &Request) -> Result<()> {
        request.check(self.context, self.vocabulary)
    }

    /// Checks `request`, and puts it in the queue.
    pub fn submit(&self, request: Request) -> Result<Reply> {
        self.check(&request)?;
        let matcher = request.grammar.as_ref().map(|grammar| {
            let factory = || grammar::factory(&self.tokenizer, self.vocabulary);
            grammar.matcher(
                self.grammars
                    .get_or_init(factory)
                    .as_ref()
                    .map_err(Error::clone)?,
            )
        });
        let (sender, chunks) = reply::unbounded_channel();
        let sequence = Sequence::new(request, matcher.transpose()?, sender);
        self.queue.send(sequence).map_err(|_| Error::Stopped)?;
        Ok(Reply {
            chunks,
            ended: false,
        })
    }
}

/// The chunks of a reply, as they are made. Dropping it stops the work.
///
/// As an iterator it blocks, so asynchronous code uses [`poll_next`](Self::poll_next).
#[derive(Debug)]
pub struct Reply {
    chunks: reply::UnboundedReceiver<Result<Chunk>>,
    ended: bool,
}

impl Reply {
    /// Polls for the next chunk, as a `Stream` does.
    pub fn poll_next(&mut self, task: &mut task::Context<'_>) -> Poll<Option<Result<Chunk>>> {
        self.chunks.poll_recv(task).map(|next| self.checked(next))
    }

    /// Makes sure that a reply ends with its end or with an error, never in silence.
    fn checked(&mut self, next: Option<Result<Chunk>>) -> Option<Result<Chunk>> {
        let next = next.or((!self.ended).then_some(Err(Error::Stopped)))?;
        self.ended = is_last(&next);
        Some(next)
    }
}

impl Iterator for Reply {
    type Item = Result<Chunk>;

    fn next(&mut self) -> Option<Result<Chunk>> {
        let next = self.chunks.blocking_recv();
        self.checked(next)
    }
}
