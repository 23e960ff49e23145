//! The threads that share a kernel's tasks.
//!
//! The caller works too, and waits only for tasks that others have begun. So a thread that the
//! system is not running holds nobody up, where a barrier would wait for it at every kernel.

use std::num::NonZero;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use memmap2::MmapMut;

use crate::Error;

/// The most threads that may be asked for.
const MOST: usize = 1024;
/// How long a waiting thread keeps its core, before it offers it to others.
const SPIN: Duration = Duration::from_micros(100);
/// How long a worker waits before it sleeps: longer than the gap between two steps.
const PATIENCE: Duration = Duration::from_millis(1);

/// A thread's own memory. It is mapped lazily, so only what kernels touch is ever resident.
#[derive(Clone, Copy)]
pub struct Scratch {
    /// 256 KiB, for weights in the form that a microkernel reads, and for its unfinished sums.
    pub buffer: *mut u8,
    /// [`Scratch::FLOATS`] more.
    pub floats: *mut f32,
}

impl Scratch {
    pub const FLOATS: usize = 4 << 20;
    const BUFFER: usize = 256 << 10;

    fn map() -> Result<MmapMut, Error> {
        MmapMut::map_anon(Self::BUFFER + 4 * Self::FLOATS)
            .map_err(|error| Error::Memory(format!("for a thread: {error}")))
    }

    fn new(memory: &mut MmapMut) -> Self {
        let (buffer, floats) = memory.split_at_mut(Self::BUFFER);
        Scratch {
            buffer: buffer.as_mut_ptr(),
            floats: floats.as_mut_ptr().cast(),
        }
    }
}

struct Job<'a> {
    tasks: usize,
    work: &'a (dyn Fn(Range<usize>, Scratch) + Sync),
}

#[derive(Debug, Default)]
#[repr(align(128))]
struct Board {
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    sleepers: AtomicUsize,
    closed: AtomicBool,
    threads: usize,
    /// Zero if there are more threads than cores.
    spin: Duration,
}

impl Board {
    /// Takes tasks until none is left: long runs at first, and single ones at the end.
    fn work(&self, scratch: Scratch) {
        let share = |left: usize| left.div_ceil(2 * self.threads);
        let claim = |left: usize| (left > 0).then(|| left - share(left));
        while let Ok(left) = self.unclaimed.try_update(AcqRel, Acquire, claim) {
            // SAFETY: a job is posted before its tasks, and lives until all of them are finished.
            let job = unsafe { &*self.job.load(Relaxed) };
            let first = job.tasks - left;
            let run = AssertUnwindSafe(|| (job.work)(first..first + share(left), scratch));
            // Unwinding would free the job under the other threads, or leave them waiting.
            catch_unwind(run).unwrap_or_else(|_| std::process::abort());
            self.unfinished.fetch_sub(share(left), Release);
        }
    }

    /// Waits for at most `limit`, and says whether `ready` came true.
    fn wait(&self, limit: Duration, ready: impl Fn() -> bool) -> bool {
        let started = Instant::now();
        while !ready() {
            match started.elapsed() {
                waited if waited > limit => return false,
                waited if waited >= self.spin => thread::yield_now(),
                _ => std::hint::spin_loop(),
            }
        }
        true
    }

    fn serve(&self, mut memory: MmapMut) {
        let wanted = || self.unclaimed.load(SeqCst) > 0 || self.closed.load(SeqCst);
        while !self.closed.load(SeqCst) {
            self.work(Scratch::new(&mut memory));
            if !self.wait(PATIENCE, wanted) {
                self.sleepers.fetch_add(1, SeqCst);
                if !wanted() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }
}

#[derive(Debug)]
struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    /// The scratch memory of whoever has entered.
    caller: Mutex<MmapMut>,
    host: Option<Host>,
}

/// A host's pool, whose threads are borrowed while there is work.
struct Host {
    spawn: Box<dyn Fn(Helper) + Send + Sync>,
    /// The scratch memory of each helper that is not running.
    idle: Arc<Mutex<Vec<MmapMut>>>,
}

type Helper = Box<dyn FnOnce() + Send>;

impl Host {
    /// Starts up to `count` helpers. Each returns when it has had nothing to do for a while.
    fn summon(&self, board: &Arc<Board>, count: usize) {
        let next = || self.idle.lock().ok()?.pop();
        for mut memory in std::iter::from_fn(next).take(count) {
            let (board, idle) = (board.clone(), self.idle.clone());
            (self.spawn)(Box::new(move || {
                while board.wait(PATIENCE, || board.unclaimed.load(SeqCst) > 0) {
                    board.work(Scratch::new(&mut memory));
                }
                idle.lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .push(memory);
            }));
        }
    }
}

impl std::fmt::Debug for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Host")
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().expect("workers abort rather than panic");
        }
    }
}

/// The threads that kernels share. Clones share them too, and take turns.
#[derive(Clone, Debug)]
pub struct Threads(Arc<Pool>);

impl Threads {
    /// `count` threads, the caller's included, or as many as affinity and the CPU quota allow.
    pub fn new(count: Option<usize>) -> Result<Threads, Error> {
        Threads::start(count, None)
    }

    /// Threads of the host's pool: `spawn` is given jobs to run there, as `rayon::ThreadPool::spawn`
    /// is, up to `count - 1` at a time. The caller works too, and waits for no job to start.
    pub fn borrowed(
        count: usize,
        spawn: impl Fn(Box<dyn FnOnce() + Send>) + Send + Sync + 'static,
    ) -> Result<Threads, Error> {
        let (spawn, idle) = (Box::new(spawn), Arc::default());
        Threads::start(Some(count), Some(Host { spawn, idle }))
    }

    fn start(count: Option<usize>, host: Option<Host>) -> Result<Threads, Error> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = count.unwrap_or(cores.min(MOST));
        if !(1..=MOST).contains(&threads) {
            let reason = format!("cannot run on {threads} threads: the range is 1 to {MOST}");
            return Err(Error::Argument(reason));
        }
        let spin = if threads <= cores {
            SPIN
        } else {
            Duration::ZERO
        };
        let mut pool = Pool {
            board: Arc::new(Board {
                threads,
                spin,
                ..Board::default()
            }),
            workers: Vec::new(),
            caller: Mutex::new(Scratch::map()?),
            host,
        };
        for index in 1..threads {
            let (board, memory) = (pool.board.clone(), Scratch::map()?);
            if let Some(Host { idle, .. }) = &pool.host {
                idle.lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .push(memory);
                continue;
            }
            let named = thread::Builder::new().name(format!("kiln-{index}"));
            let worker = named.spawn(move || board.serve(memory));
            let failed = |error| Error::Unsupported(format!("cannot start a thread: {error}"));
            pool.workers.push(worker.map_err(failed)?);
        }
        Ok(Threads(Arc::new(pool)))
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.board.threads
    }

    pub(super) fn enter(&self) -> Team<'_> {
        Team {
            pool: &self.0,
            memory: self.0.caller.lock().unwrap_or_else(PoisonError::into_inner),
        }
    }
}

/// The sole use of the threads.
pub struct Team<'a> {
    pool: &'a Pool,
    memory: MutexGuard<'a, MmapMut>,
}

impl Team<'_> {
    pub fn size(&self) -> usize {
        self.pool.board.threads
    }

    /// Calls `work` on ranges that together are `0..tasks`, and returns when all are done.
    pub fn share(&mut self, tasks: usize, work: &(dyn Fn(Range<usize>, Scratch) + Sync)) {
        let (board, scratch) = (&self.pool.board, Scratch::new(&mut self.memory));
        if tasks <= 1 || board.threads == 1 {
            return work(0..tasks, scratch);
        }
        // Before the job is posted, since the host's code may panic.
        if let Some(host) = &self.pool.host {
            host.summon(board, tasks - 1);
        }
        let job = Job { tasks, work };
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        board.unfinished.store(tasks, Relaxed);
        board.unclaimed.store(tasks, SeqCst);
        if board.sleepers.load(SeqCst) > 0 {
            for worker in self.pool.workers.iter().take(tasks - 1) {
                worker.thread().unpark();
            }
        }
        board.work(scratch);
        board.wait(Duration::MAX, || board.unfinished.load(Acquire) == 0);
    }
}
