//! Finishes the schedule of one bucket: scratch buffers share memory unless they are live at once.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::RangeInclusive;

use tensorkiln_ir::{Bucket, Buffer, Config, Device, Extent, Home, Plan, Schedule, Step, Target};

use crate::arena::Arena;
use crate::schedule::Timeline;
use crate::turns::Level;

/// `selected` gives a task's entry of the plan's kernels, and its configuration.
pub(crate) fn allocate<'c>(
    timeline: &Timeline,
    target: &Target,
    bucket: &Bucket,
    selected: impl Fn(usize) -> (usize, &'c Config),
) -> Schedule {
    let mut buffers = timeline.buffers.clone();
    let mut lives: HashMap<usize, RangeInclusive<usize>> = HashMap::new();
    // Each level's first step, and the device of the last level if it was work.
    let (mut steps, mut starts, mut working) = (Vec::new(), Vec::new(), None);
    for (level, actions) in timeline.levels.iter().enumerate() {
        starts.push(steps.len());
        let actions = match actions {
            Level::Work(actions) => actions,
            &Level::Wait(level) => {
                let step = starts[level + 1] - 1;
                steps.push(Step::Wait { step });
                working = None;
                continue;
            }
        };
        let device = actions[0].device;
        steps.extend((working.replace(device) == Some(device)).then_some(Step::Barrier));
        let mut counted = 0;
        let mut live = |place: usize, until: usize| {
            let life = lives.entry(place).or_insert(level..=until);
            *life = *life.start()..=until.max(*life.end());
        };
        for action in actions {
            let arguments = Vec::from_iter(action.uses.iter().map(|&(place, _)| place));
            steps.push(match action.task {
                None => {
                    let (from, to) = (arguments[0], arguments[1]);
                    // The runtime may put off the download of an output until the end.
                    let output = matches!(buffers[to].home, Home::Output(_));
                    live(
                        from,
                        if output {
                            timeline.levels.len() - 1
                        } else {
                            level
                        },
                    );
                    live(to, level);
                    Step::Transfer { from, to }
                }
                Some(task) => {
                    let (kernel, config) = selected(task);
                    let mut private = |home, factor| {
                        (factor > 0).then(|| {
                            buffers.push(Buffer {
                                device,
                                home,
                                bytes: Extent {
                                    symbol: None,
                                    factor,
                                },
                            });
                            buffers.len() - 1
                        })
                    };
                    let counter_bytes = size_of::<u32>() * config.counters;
                    let workspace = private(Home::Scratch(0), config.workspace_bytes);
                    let counters = private(Home::Counters(counted), counter_bytes);
                    counted += counter_bytes.next_multiple_of(Plan::ALIGNMENT);
                    arguments
                        .iter()
                        .chain(&workspace)
                        .for_each(|&place| live(place, level));
                    Step::Run {
                        kernel,
                        arguments,
                        workspace,
                        counters,
                    }
                }
            });
        }
    }

    // The largest go first, each into the lowest gap that is free for all its life.
    let size = |buffer: &Buffer| buffer.bytes.bound(bucket).next_multiple_of(Plan::ALIGNMENT);
    let mut scratch: Vec<usize> = (0..buffers.len())
        .filter(|&place| buffers[place].home == Home::Scratch(0))
        .collect();
    scratch.sort_by_key(|&place| Reverse(size(&buffers[place])));
    let mut arenas = HashMap::new();
    for place in scratch {
        let (device, size) = (buffers[place].device, size(&buffers[place]));
        let span = match device {
            Device::Vulkan(gpu) => target.gpus[gpu].span(),
            Device::Cpu => usize::MAX,
        };
        let arena = arenas
            .entry(device)
            .or_insert_with(|| Arena::new(timeline.levels.len(), span));
        buffers[place].home = Home::Scratch(arena.take(size, lives[&place].clone()));
    }
    Schedule {
        bucket: bucket.clone(),
        buffers,
        steps,
    }
}
