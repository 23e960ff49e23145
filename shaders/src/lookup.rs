//! Fits `lookup.glsl`.

use tensorkiln_ir::{Lookup, Tile};

use crate::layout::{self, Bands};
use crate::shader::Shader;
use crate::{Built, Job};

pub(crate) const TILE: Tile = Tile {
    threads: 128,
    rows: 0,
    columns: 0,
    split: 0,
    shares: 0,
    reuse: 0,
    staged: false,
};

pub(crate) fn build<'j>(job: Job<'j>, lookup: &Lookup, tile: Tile) -> Built<'j> {
    let rows = lookup.rows.bound(job.bucket);
    let groups = (rows * lookup.depth.div_ceil(32)).div_ceil(tile.threads);
    let shader = Shader::new(job, "lookup.glsl", tile.threads, groups)
        .numbers(&[
            ("PARTS", 1),
            ("DEPTH", lookup.depth),
            ("ENTRIES", lookup.entries),
        ])
        .extent("ROWS", lookup.rows);
    let shader = layout::describe(
        shader,
        &[(0, Bands::new(lookup.layout, lookup.entries, lookup.depth))],
    );
    Built {
        shaders: vec![shader],
        bytes_read: 4 * rows * lookup.depth,
        ..Built::default()
    }
}
