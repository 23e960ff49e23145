//! A schedule's command buffers on one GPU, recorded once and submitted for each run.

use std::time::Duration;

use ash::vk;
use tensorkiln_ir::Extent;

use super::Session;
use super::device::Owned;
use crate::Error;
use crate::context::Request;

pub(crate) struct Recording {
    pub(super) pool: Owned<vk::CommandPool>,
    pub(super) segments: Vec<Segment>,
    /// A timestamp before and after each kernel, and how many kernels there are.
    pub(super) timed: Option<(Owned<vk::QueryPool>, usize)>,
    /// For each segment that this run has submitted, the timeline's count at its end.
    pub(super) submitted: Vec<u64>,
    /// How many of those the host has waited for.
    pub(super) finished: usize,
}

#[derive(Default)]
pub(super) struct Segment {
    /// Each with the output that is all it downloads, if that is so.
    pub(super) submissions: Vec<(vk::CommandBuffer, Option<usize>)>,
    pub(super) uploads: Vec<HostCopy>,
    pub(super) downloads: Vec<HostCopy>,
}

/// The host's half of a transfer, where the host's buffer is in the memory of another GPU.
pub(super) struct HostCopy {
    pub(super) from: *const u8,
    pub(super) to: *mut u8,
    pub(super) bytes: Extent,
    pub(super) output: Option<usize>,
}

fn copy(copies: &[HostCopy], request: &Request<'_>) {
    for copy in copies
        .iter()
        .filter(|c| c.output.is_none_or(request.wanted))
    {
        let bytes = copy.bytes.length(request.lengths);
        // SAFETY: both ends have room for the bucket's bounds, and the plan's waits have seen to it
        // that no device is using them.
        unsafe { copy.to.copy_from_nonoverlapping(copy.from, bytes) };
    }
}

impl Recording {
    /// Submits the next segment. [`finish`](Self::finish) must follow, whatever happens.
    pub(crate) fn submit(
        &mut self,
        session: &mut Session,
        request: &Request<'_>,
    ) -> Result<(), Error> {
        if self.submitted.is_empty() {
            session.start(request.lengths);
        }
        let segment = &self.segments[self.submitted.len()];
        copy(&segment.uploads, request);
        let needed =
            (segment.submissions.iter()).filter(|(_, only)| only.is_none_or(request.wanted));
        let mut count = 0;
        for &(commands, _) in needed {
            // What has been submitted cannot be taken back.
            if let Some(canceller) = request.canceller {
                session.timeline.reach(count)?;
                canceller.check()?;
            }
            count = session.timeline.submit(commands)?;
        }
        self.submitted.push(count);
        Ok(())
    }

    /// Waits for this many segments.
    pub(crate) fn wait(
        &mut self,
        session: &mut Session,
        segments: usize,
        request: &Request<'_>,
    ) -> Result<(), Error> {
        if let Some(&count) = self.submitted[self.finished..segments].last() {
            session.timeline.reach(count)?;
        }
        for segment in &self.segments[self.finished..segments] {
            copy(&segment.downloads, request);
        }
        self.finished = segments;
        Ok(())
    }

    /// Waits for all that has been submitted, and gets ready for the next run.
    pub(crate) fn finish(
        &mut self,
        session: &mut Session,
        request: &Request<'_>,
    ) -> Result<(), Error> {
        let ended = session.end();
        let result = ended.and_then(|()| self.wait(session, self.submitted.len(), request));
        self.submitted.clear();
        self.finished = 0;
        result
    }

    /// The time of each kernel in the last run, if it was recorded with timestamps.
    pub(crate) fn times(&self) -> Result<Vec<Duration>, Error> {
        let Some((queries, kernels @ 1..)) = &self.timed else {
            return Ok(Vec::new());
        };
        let (device, mut ticks) = (&queries.device, vec![0u64; 2 * kernels]);
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: the run wrote this many queries.
        unsafe {
            device
                .raw
                .get_query_pool_results(queries.raw, 0, &mut ticks, flags)
        }?;
        let tick = f64::from(device.info.tick_nanoseconds) * 1e-9;
        let span =
            |pair: &[u64]| Duration::from_secs_f64(pair[1].saturating_sub(pair[0]) as f64 * tick);
        Ok(ticks.chunks(2).map(span).collect())
    }
}
