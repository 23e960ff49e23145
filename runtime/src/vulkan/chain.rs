//! Decides which barriers of a plan have to be barriers on the device. Chained dispatches count
//! their finished workgroups and wait for that count, so they need none between them.

#[derive(Clone, Default)]
pub(super) struct Chain {
    /// The workgroups of all chained dispatches so far.
    started: u32,
    /// Those of them that the next has to wait for.
    turn: u32,
    /// Whether a dispatch since the last barrier does not count its workgroups.
    uncounted: bool,
    /// Whether the plan has had a barrier since then.
    owed: bool,
    /// Whether the count cannot stand in for it.
    due: bool,
}

impl Chain {
    /// The plan has a barrier here.
    pub(super) fn order(&mut self) {
        (self.turn, self.owed, self.due) = (self.started, true, self.uncounted);
    }

    /// Whether a barrier has to be recorded before the next dispatch.
    pub(super) fn needs_barrier(&self, chained: bool) -> bool {
        self.due || (self.owed && !chained)
    }

    /// One has been recorded.
    pub(super) fn passed_barrier(&mut self) {
        *self = Chain {
            started: self.started,
            ..Chain::default()
        };
    }

    /// Takes a dispatch, and gives the count that it waits for.
    pub(super) fn dispatch(&mut self, chained: bool, groups: u32) -> u32 {
        if chained {
            self.started += groups;
        } else {
            self.uncounted = true;
        }
        self.turn
    }
}

/// A software driver runs dispatches one by one, so it would not show a missing wait.
#[test]
fn each_dispatch_waits_for_all_before_the_plans_last_barrier() {
    for choices in 0..1u32 << 14 {
        let (mut chain, mut all_chained, mut barriers) = (Chain::default(), true, 0);
        // Whether each earlier dispatch counts, and how many stand before each kind of barrier.
        let (mut earlier, mut planned, mut recorded) = (Vec::new(), 0, 0);
        for step in 0..7 {
            let [ordered, chained] = [0, 1].map(|bit| choices >> (2 * step + bit) & 1 == 1);
            if ordered {
                chain.order();
                planned = step;
            }
            if chain.needs_barrier(chained) {
                chain.passed_barrier();
                (recorded, barriers) = (step, barriers + 1);
            }
            let turn = chain.dispatch(chained, 3);
            if recorded < planned {
                assert!(chained && earlier[recorded..planned].iter().all(|&counts| counts));
                let counting = earlier[..planned].iter().filter(|&&counts| counts);
                assert_eq!(turn as usize, 3 * counting.count(), "{choices:b}");
            }
            earlier.push(chained);
            all_chained &= chained;
        }
        assert!(!all_chained || barriers == 0);
    }
}
