//! Runs kernels on the host: generated code, around microkernels for matmul and attention.
//!
//! Every sum has one order, fixed by the kernel's shape. So a result has the same bits at any
//! thread count, and a row has the same bits in any batch.
//!
//! | file | job |
//! |---|---|
//! | `features`, `threads` | what the processor can do, and who does the work |
//! | `vector` | 16 lanes on each instruction set |
//! | `stream` | prefetching |
//! | `plain` | the arguments that need no generated code |
//! | `matmul` | stages the input, and cuts a product into pieces |
//! | `records`, `blocks` | the two sides of a quantized product: 8-bit inputs, and the weights |
//! | `codes`, `floats`, `amx` | one piece: of quantized weights, of floats, of either in tiles |
//! | `signs` | one piece of large levels on AVX2, whose product of bytes would saturate |
//! | `softmax` | the exponentials of a softmax, between its generated functions |
//! | `attention` | attention over a paged cache |
//! | `recurrence` | the scans of recurrent models |
#![allow(unsafe_code, reason = "generated code and vector intrinsics")]

#[cfg(target_arch = "x86_64")]
mod amx;
mod attention;
mod blocks;
mod codes;
mod features;
mod floats;
mod matmul;
mod plain;
mod records;
mod recurrence;
#[cfg(target_arch = "x86_64")]
mod signs;
mod softmax;
mod stream;
mod threads;
mod vector;

use std::ops::Range;
use std::time::{Duration, Instant};
use std::{mem, slice};

use memmap2::{Mmap, MmapMut};
use tensorkiln_ir::panels::{self, PANEL, Packing};
use tensorkiln_ir::{
    Body, Code, Coding, Device, Kernel, Layout, Lookup, Nest, Program, Selected, Tier,
};

pub use features::host;
pub use threads::Threads;

use crate::Error;
use codes::Codes;
use matmul::Stage;
use threads::Team;
use vector::Vector;

/// About as many elements of a loop nest as are worth handing to another thread.
const GRAIN: usize = 4096;

/// A generated function: `(arguments, lengths, tile, first row, end row, first column, end column)`.
#[cfg(target_arch = "x86_64")]
type Entry =
    unsafe extern "sysv64" fn(*const *mut u8, *const usize, *mut f32, usize, usize, usize, usize);
#[cfg(not(target_arch = "x86_64"))]
type Entry =
    unsafe extern "C" fn(*const *mut u8, *const usize, *mut f32, usize, usize, usize, usize);

/// One run of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The entry of [`Plan::kernels`](tensorkiln_ir::Plan::kernels).
    pub kernel: usize,
    /// The address of each argument.
    pub arguments: [*mut u8; Kernel::MAX_ARGUMENTS],
    /// The workspace that the kernel's configuration asks for.
    pub workspace: *mut u8,
    /// The counters that it asks for.
    pub counters: *mut u8,
}

// SAFETY: a call only holds addresses. `Kernels::run` states the rules for using them.
unsafe impl Send for Call {}
// SAFETY: as for `Send`.
unsafe impl Sync for Call {}

#[derive(Debug)]
struct Loaded {
    body: Body,
    tier: Tier,
    run: Run,
    entries: Vec<Entry>,
    /// How a matmul stages its input for each packing.
    stages: Vec<Stage>,
    has_workspace: bool,
    /// The size of a matmul's staged input.
    staged_bytes: usize,
    /// See [`plain::arguments`].
    plain: [Option<usize>; 2],
}

/// All that the threads know of one call.
struct Frame<'a> {
    kernel: &'a Loaded,
    call: &'a Call,
    lengths: &'a [usize],
}

impl Frame<'_> {
    /// Runs one of the kernel's generated functions.
    ///
    /// # Safety
    /// The ranges lie within the function's bounds, and `tile` has room for them.
    unsafe fn invoke(
        &self,
        entry: usize,
        tile: *mut f32,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let (arguments, lengths) = (self.call.arguments.as_ptr(), self.lengths.as_ptr());
        let function = self.kernel.entries[entry];
        // SAFETY: within its bounds, generated code stays inside the call's buffers.
        unsafe {
            function(
                arguments,
                lengths,
                tile,
                rows.start,
                rows.end,
                columns.start,
                columns.end,
            )
        }
    }

    /// An element of an `i32` argument, moved into `0..length`.
    ///
    /// # Safety
    /// The argument has that element.
    unsafe fn index(&self, slot: usize, at: usize, length: usize) -> usize {
        // SAFETY: the caller's promise.
        let index = unsafe { self.call.arguments[slot].cast::<i32>().add(at).read() };
        (index.max(0) as usize).min(length.saturating_sub(1))
    }
}

/// `range` in pieces of `size`.
#[inline]
fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let (mut start, end) = (range.start, range.end);
    std::iter::from_fn(move || {
        let piece = start..end.min(start + size);
        start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// A program's CPU kernels, ready to run.
#[derive(Debug)]
pub struct Kernels {
    kernels: Vec<Option<Loaded>>,
    /// What their entries point into.
    _code: Mmap,
}

impl Kernels {
    /// Maps the machine code of `program`, unless it was compiled for a processor that can do more.
    pub fn load(program: &Program) -> Result<Kernels, Error> {
        let kernels = &program.plan.kernels;
        if kernels.iter().any(|kernel| kernel.device == Device::Cpu) {
            features::require(&program.plan.target.cpu)?;
        }
        let mut bytes = Vec::new();
        let place = |code: &Code| {
            let Code::Cpu(code) = code else { return None };
            let start = bytes.len().next_multiple_of(64);
            bytes.resize(start, 0);
            bytes.extend(&code.bytes);
            Some(code.entries.iter().map(|entry| start + entry).collect())
        };
        let offsets: Vec<Option<Vec<usize>>> = program.code.iter().map(place).collect();
        let code = MmapMut::map_anon(bytes.len() + 1).and_then(|mut map| {
            map[..bytes.len()].copy_from_slice(&bytes);
            map.make_exec()
        });
        let code = code.map_err(|e| Error::Unsupported(format!("cannot map machine code: {e}")))?;

        let load = |Selected {
                        kernel,
                        bucket,
                        config,
                        ..
                    }: &Selected,
                    offsets: Vec<usize>| {
            let (mut stages, mut staged_bytes) = (Vec::new(), 0);
            match &kernel.body {
                Body::MatMul(matmul) => {
                    (stages, staged_bytes) = panels::stages(matmul, bucket, config.tier)
                }
                Body::Attention(attention) => attention::check(attention)?,
                Body::Loops(_) | Body::Lookup(_) | Body::Recurrence(_) => {}
            }
            // SAFETY: a program is trusted: a function of this type starts at each entry.
            let entry = |at| unsafe { mem::transmute::<*const u8, Entry>(code.as_ptr().add(at)) };
            let (run, codes) = instances(config.tier);
            let stage = |(packing, offset): (Packing, usize)| Stage {
                packing,
                offset,
                codes: match packing.layout {
                    Layout::Codes(coding) => Some(codes(coding)),
                    Layout::Float(_) => None,
                },
            };
            Ok(Loaded {
                body: kernel.body.clone(),
                tier: config.tier,
                run,
                entries: offsets.into_iter().map(entry).collect(),
                stages: stages.into_iter().map(stage).collect(),
                staged_bytes,
                has_workspace: config.workspace_bytes > 0,
                plain: plain::arguments(kernel),
            })
        };
        let kernels = kernels.iter().zip(offsets);
        let kernels = kernels.map(|(kernel, offsets)| offsets.map(|o| load(kernel, o)).transpose());
        Ok(Kernels {
            kernels: kernels.collect::<Result<_, Error>>()?,
            _code: code,
        })
    }

    /// Runs `calls` in order, and allocates nothing. `times` gets the duration of each.
    ///
    /// # Safety
    /// Each call names a CPU kernel whose bucket holds `lengths`. Each address is that of a buffer
    /// of the planned size, aligned as planned and followed by 256 readable bytes. Nothing else
    /// uses the buffers that the calls write.
    pub unsafe fn run(
        &self,
        threads: &Threads,
        calls: &[Call],
        lengths: &[usize],
        mut times: Option<&mut [Duration]>,
    ) {
        let team = &mut threads.enter();
        for (index, call) in calls.iter().enumerate() {
            let started = times.is_some().then(Instant::now);
            let kernel = self.kernels[call.kernel].as_ref().expect("a CPU kernel");
            let frame = Frame {
                kernel,
                call,
                lengths,
            };
            // SAFETY: the caller's promise, and `load` has seen the tier's features.
            unsafe { (kernel.run)(&frame, team) };
            if let (Some(times), Some(started)) = (&mut times, started) {
                times[index] = started.elapsed();
            }
        }
    }
}

type Run = unsafe fn(&Frame<'_>, &mut Team<'_>);

/// What runs a kernel of `tier`, and what picks its microkernels for a coding.
fn instances(tier: Tier) -> (Run, fn(Coding) -> Codes) {
    fn of<V: Vector>() -> (Run, fn(Coding) -> Codes) {
        (run::<V>, Codes::new::<V>)
    }
    match tier {
        #[cfg(target_arch = "x86_64")]
        Tier::Avx2 => of::<vector::Avx2<false>>(),
        #[cfg(target_arch = "x86_64")]
        Tier::AvxVnni => of::<vector::Avx2<true>>(),
        #[cfg(target_arch = "x86_64")]
        Tier::Avx512 | Tier::Avx512Bf16 | Tier::Amx => of::<vector::Avx512>(),
        _ => of::<vector::Portable>(),
    }
}

/// # Safety
/// Here and below, that of [`Kernels::run`], on a processor that has `V`.
unsafe fn run<V: Vector>(frame: &Frame<'_>, team: &mut Team<'_>) {
    // SAFETY: the caller's promise.
    unsafe {
        match &frame.kernel.body {
            Body::Loops(nests) if frame.kernel.entries.len() > nests.len() => {
                softmax::run::<V::Floats>(&nests[0], frame, team)
            }
            Body::Loops(nests) => {
                for (entry, nest) in nests.iter().enumerate() {
                    run_nest(entry, nest, frame, team);
                }
            }
            Body::MatMul(matmul) => matmul::run::<V>(matmul, frame, team),
            Body::Recurrence(kernel) => recurrence::run::<V::Floats>(kernel, frame, team),
            Body::Lookup(lookup) => look_up(lookup, frame, team),
            Body::Attention(attention) => attention::run::<V::Floats>(attention, frame, team),
        }
    }
}

unsafe fn run_nest(entry: usize, nest: &Nest, frame: &Frame<'_>, team: &mut Team<'_>) {
    let rows = nest.rows.length(frame.lengths);
    let reduced: usize = nest.reductions.iter().map(|r| r.length).sum();
    let mut height = (GRAIN / (nest.columns + reduced).max(1)).max(1);
    if panels::by_rows(nest) {
        height = height.next_multiple_of(PANEL);
    }
    // Each piece of a row would repeat the reductions.
    let width = GRAIN * (1 + reduced / PANEL);
    let across = nest.columns.div_ceil(width);
    team.share(rows.div_ceil(height) * across, &|tasks, scratch| {
        for task in tasks {
            let (top, left) = (task / across * height, task % across * width);
            let (rows, columns) = (
                top..rows.min(top + height),
                left..nest.columns.min(left + width),
            );
            // SAFETY: the ranges are within the nest, and no two tasks share a point.
            unsafe { frame.invoke(entry, scratch.floats, rows, columns) };
        }
    });
}

unsafe fn look_up(lookup: &Lookup, frame: &Frame<'_>, team: &mut Team<'_>) {
    let packing = Packing::new(lookup.layout, lookup.depth, frame.kernel.tier);
    let (columns, bytes) = (packing.strip() * PANEL, packing.bytes(lookup.depth));
    team.share(lookup.rows.length(frame.lengths), &|rows, _| {
        let [matrix, _, result, ..] = frame.call.arguments;
        for row in rows {
            // SAFETY: the index is clamped into the matrix, and the result's row is this task's.
            unsafe {
                let values = result.cast::<f32>().add(row * lookup.depth);
                let values = slice::from_raw_parts_mut(values, lookup.depth);
                if lookup.entries == 0 {
                    values.fill(f32::NAN);
                    continue;
                }
                let entry = frame.index(1, row, lookup.entries);
                let strip = slice::from_raw_parts(matrix.add(entry / columns * bytes), bytes);
                packing.decode(strip, entry % columns, values);
            }
        }
    });
}
