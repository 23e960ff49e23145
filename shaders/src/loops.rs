//! Fits `loops.glsl`.

use tensorkiln_ir::{Nest, Refusal, Tile};

use crate::shader::{Shader, length};
use crate::{Built, Job, hooks, require};

/// The threads that can share a row, at four terms each. Without reductions there are no teams.
fn team(nest: &Nest) -> usize {
    let longest = nest
        .reductions
        .iter()
        .map(|reduction| reduction.length)
        .max();
    longest.map_or(0, |length| {
        length.max(nest.columns).div_ceil(4).next_power_of_two()
    })
}

pub(crate) fn tiles(job: Job<'_>, nests: &[Nest]) -> Vec<Tile> {
    // Large workgroups pay only for rows that are long and too few to fill the device.
    let few = nests
        .iter()
        .filter(|nest| nest.rows.bound(job.bucket) < 2 * job.gpu.units);
    let wanted = few.map(team).fold(256, usize::max);
    let mut sizes = [128usize, 256, 512, 1024];
    sizes.sort_by_key(|size| size.abs_diff(wanted));
    sizes
        .map(|threads| Tile {
            threads,
            ..Tile::default()
        })
        .into()
}

pub(crate) fn build<'j>(job: Job<'j>, nests: &[Nest], tile: Tile) -> Result<Built<'j>, Refusal> {
    require(
        tile.threads.is_power_of_two(),
        "needs a power of two of threads",
    )?;
    let rows = |nest: &Nest| nest.rows.bound(job.bucket);
    // Where the rows alone fill the device, smaller teams spend less on joining their sums.
    let team = |nest: &Nest| {
        let filling = (2048 * job.gpu.units / rows(nest).max(1)).next_power_of_two();
        let most = team(nest).min(tile.threads);
        most.min(filling.max(team(nest) / 4))
    };
    let threads = |nest: &Nest| {
        rows(nest)
            * if team(nest) == 0 {
                nest.columns
            } else {
                team(nest)
            }
    };
    let groups: Vec<usize> = nests
        .iter()
        .map(|nest| threads(nest).div_ceil(tile.threads))
        .collect();
    let shader = hooks::sized(
        Shader::new(job, "loops.glsl", tile.threads, groups.iter().sum()),
        job,
    )
    .part_groups(&groups)
    .table("TEAM", nests.iter().map(team))
    .table("ROWS", nests.iter().map(|nest| length(job, nest.rows)))
    .table("COLUMNS", nests.iter().map(|nest| nest.columns))
    .exchange(
        nests
            .iter()
            .any(|nest| team(nest) > job.gpu.subgroup.unwrap_or(1)),
    );
    let row_elements =
        |nest: &Nest| nest.columns + nest.reductions.iter().map(|r| r.length).sum::<usize>();
    let elements: usize = nests
        .iter()
        .map(|nest| rows(nest) * row_elements(nest))
        .sum();
    Ok(Built {
        shaders: vec![shader.chain(elements <= 1 << 19)],
        bytes_read: 8 * elements,
        ..Built::default()
    })
}
