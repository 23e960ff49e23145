//! Orders the actions of all devices, so that they hand over seldom and work at the same time.
//!
//! In a *turn* the CPU does all that it can, and then each GPU is given all that it can do. What
//! needs a GPU's result on another device falls into a later turn. Each device first does what the
//! others need, and the rest while they work.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::hash::Hash;

use itertools::Itertools;
use tensorkiln_ir::{Buffer, Device, Home, Place};

/// A run of a task, or a transfer.
pub(crate) struct Action {
    /// The task's position, unless this is a transfer from its first buffer to its second.
    pub(crate) task: Option<usize>,
    pub(crate) device: Device,
    /// Its buffers, each with whether it writes it.
    pub(crate) uses: Vec<(Place, bool)>,
    /// Whether it is taken to be worth a submission of its own.
    pub(crate) heavy: bool,
}

pub(crate) enum Level {
    /// Actions of one device that do not depend on each other.
    Work(Vec<Action>),
    /// The host waits for this level of a GPU.
    Wait(usize),
}

/// Sorts the actions into the order of a run. Those with one value are a segment.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    turn: usize,
    /// Whether the CPU does it after the turn's submissions.
    last: bool,
    device: Device,
    /// Whether it comes after all that other devices need of this one.
    late: bool,
}

/// The levels of `actions`, which are in program order. The host's scratch buffers that a GPU
/// uses become shared ones.
pub(crate) fn levels(actions: Vec<Action>, buffers: &mut [Buffer]) -> Vec<Level> {
    let before = predecessors(&actions, Some);
    let ranks = ranks(&actions, &before);
    let depths = depths(&actions, &before, &ranks, buffers);
    let keys = ranks.into_iter().zip(depths);
    let (keys, actions): (Vec<_>, Vec<_>) = keys.zip(actions).sorted_by_key(|pair| pair.0).unzip();
    share(&actions, |index| keys[index].0.turn, buffers);

    let on_host =
        |place: Place| (buffers[place].device == Device::Cpu).then(|| buffers[place].home);
    let before = predecessors(&actions, on_host);
    let (mut actions, mut levels) = (actions.into_iter(), Vec::new());
    // The last level of each action's segment, and of what the host knows each GPU to have done.
    let (mut ends, mut done) = (Vec::new(), HashMap::new());
    for segment in keys.chunk_by(|a, b| a.0 == b.0) {
        let needed = before[ends.len()..][..segment.len()].iter().flatten();
        let needed = needed.map(|&index| (keys[index].0.device, index));
        let needed = needed.filter(|(gpu, _)| ![Device::Cpu, segment[0].0.device].contains(gpu));
        for (gpu, index) in needed.sorted().rev() {
            if done.get(&gpu) < Some(&ends[index]) {
                done.insert(gpu, ends[index]);
                levels.push(Level::Wait(ends[index]));
            }
        }
        for level in segment.chunk_by(PartialEq::eq) {
            levels.push(Level::Work(actions.by_ref().take(level.len()).collect()));
        }
        ends.resize(ends.len() + segment.len(), levels.len() - 1);
    }
    levels
}

/// For each action, the nearest earlier ones that use the same `memory`, where either writes it.
fn predecessors<Memory: Hash + Eq>(
    actions: &[Action],
    memory: impl Fn(Place) -> Option<Memory>,
) -> Vec<Vec<usize>> {
    let mut users: HashMap<Memory, (Option<usize>, Vec<usize>)> = HashMap::new();
    let before = |(index, action): (usize, &Action)| {
        let mut before = Vec::new();
        for &(place, written) in &action.uses {
            let Some(memory) = memory(place) else {
                continue;
            };
            let (writer, readers) = users.entry(memory).or_default();
            before.extend(*writer);
            if written {
                before.append(readers);
                *writer = Some(index);
            } else {
                readers.push(index);
            }
        }
        before.retain(|&other| other != index);
        before
    };
    actions.iter().enumerate().map(before).collect()
}

/// The earliest turn of each action, if the CPU has none before `first`.
fn turns(actions: &[Action], before: &[Vec<usize>], first: usize) -> Vec<usize> {
    let mut turns: Vec<usize> = Vec::with_capacity(actions.len());
    for (&Action { device, .. }, before) in actions.iter().zip(before) {
        let awaited = |other: usize| ![Device::Cpu, device].contains(&actions[other].device);
        let after = |&other: &usize| turns[other] + usize::from(awaited(other));
        let earliest = if device == Device::Cpu { first } else { 0 };
        turns.push(before.iter().map(after).fold(earliest, usize::max));
    }
    turns
}

fn ranks(actions: &[Action], before: &[Vec<usize>]) -> Vec<Rank> {
    // GPUs go first if they have enough to do without the CPU.
    let turns = Some(turns(actions, before, 1))
        .filter(|turns| {
            (actions.iter().zip(turns)).any(|(action, &turn)| action.heavy && turn == 0)
        })
        .unwrap_or_else(|| turns(actions, before, 0));
    let side = |index: usize| (turns[index], actions[index].device);
    let mut needed = vec![false; actions.len()];
    for index in (0..actions.len()).rev() {
        for &other in &before[index] {
            needed[other] |= actions[other].device != actions[index].device
                || (needed[index] && turns[other] == turns[index]);
        }
    }
    let spare = (0..actions.len()).filter(|&index| actions[index].heavy && !needed[index]);
    let parted: HashSet<_> = spare.map(side).collect();
    let rank = |index: usize| {
        let (turn, device) = side(index);
        let late = !needed[index] && parted.contains(&(turn, device));
        Rank {
            turn,
            last: late && device == Device::Cpu,
            device,
            late,
        }
    };
    (0..actions.len()).map(rank).collect()
}

/// Each action's level within its segment. Downloads share one, since copies need a barrier of
/// their own on either side.
fn depths(
    actions: &[Action],
    before: &[Vec<usize>],
    ranks: &[Rank],
    buffers: &[Buffer],
) -> Vec<usize> {
    let mut depths: Vec<usize> = Vec::with_capacity(actions.len());
    for (before, rank) in before.iter().zip(ranks) {
        let near = before.iter().filter(|&&other| ranks[other] == *rank);
        depths.push(near.map(|&other| depths[other] + 1).max().unwrap_or(0));
    }
    let downloads = actions.iter().positions(|action| {
        action.task.is_none() && buffers[action.uses[1].0].device == Device::Cpu
    });
    let downloads = downloads.sorted_by_key(|&index| (ranks[index], depths[index]));
    for together in downloads.as_slice().chunk_by(|&a, &b| ranks[a] == ranks[b]) {
        let deepest = depths[together[together.len() - 1]];
        together.iter().for_each(|&index| depths[index] = deepest);
    }
    depths
}

/// Gives a shared buffer to each value that crosses. One is taken again by a value of the same
/// size after a whole turn's rest, so that nobody has to wait for it.
fn share(actions: &[Action], turn: impl Fn(usize) -> usize, buffers: &mut [Buffer]) {
    let mut lives = indexmap::IndexMap::new();
    for (index, action) in actions.iter().enumerate() {
        for &(place, _) in &action.uses {
            if let (Device::Cpu, Home::Scratch(_)) = (buffers[place].device, buffers[place].home) {
                let (_, last, crosses) = lives.entry(place).or_insert((turn(index), 0, false));
                *last = turn(index);
                *crosses |= action.device != Device::Cpu;
            }
        }
    }
    let (mut taken, mut count) = (HashMap::<_, BinaryHeap<_>>::new(), 0);
    for (place, (first, last, _)) in lives.into_iter().filter(|(_, life)| life.2) {
        let taken = taken.entry(buffers[place].bytes).or_default();
        let number = match taken.peek() {
            Some(&Reverse((until, number))) if until + 1 < first => {
                taken.pop();
                number
            }
            _ => count,
        };
        count = count.max(number + 1);
        taken.push(Reverse((last, number)));
        buffers[place].home = Home::Shared(number);
    }
}
