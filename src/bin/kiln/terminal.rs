//! What goes to stderr while a command works: logs and progress bars.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use tensorkiln::{Progress, Task};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Sends logs to stderr, down to the level in `KILN_LOG`.
pub fn start_logging() -> anyhow::Result<()> {
    let level = match std::env::var("KILN_LOG") {
        Ok(level) => level.parse().context("KILN_LOG")?,
        Err(_) => LevelFilter::INFO,
    };
    let logger = tracing_subscriber::fmt().with_max_level(level);
    logger
        .with_writer(std::io::stderr)
        .event_format(Plain)
        .init();
    Ok(())
}

/// A line for people: the message, marked if it is a warning.
struct Plain;

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => out.write_str("error: ")?,
            Level::WARN => out.write_str("warning: ")?,
            _ => {}
        }
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}

/// A bar for each task of the compiler, if stderr is a terminal.
pub fn progress() -> Progress {
    let shown: Mutex<Option<ProgressBar>> = Mutex::default();
    Progress::new(move |task, done, total| {
        let mut shown = shown.lock().unwrap_or_else(PoisonError::into_inner);
        if done == total {
            shown.take().inspect(|bar| bar.finish_and_clear());
            return;
        }
        let bar = shown.get_or_insert_with(|| {
            let template = match task {
                Task::Compiling => "compiling {bar:30} {pos}/{len} kernels",
                Task::Packing => "packing   {bar:30} {bytes}/{total_bytes}",
            };
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            ProgressBar::new(total as u64).with_style(style)
        });
        bar.set_position(done as u64);
    })
}
