//! The table of formats. Adding one is a row in `FORMATS` and its `unpack` function.

use half::f16;

use super::{Block, Coding, Levels, grid};

pub(super) struct Description {
    pub name: &'static str,
    pub gguf_id: u32,
    pub block_bytes: usize,
    pub coding: Coding,
    pub unpack: fn(&[u8], &mut Block),
    /// If a block of the file is two of the coding's, this reads the second.
    pub second: Option<fn(&[u8], &mut Block)>,
    pub unit: f32,
}

impl Description {
    const fn then(self, second: fn(&[u8], &mut Block)) -> Self {
        Description {
            second: Some(second),
            ..self
        }
    }

    const fn over(self, divisor: f32) -> Self {
        Description {
            unit: 1.0 / divisor,
            ..self
        }
    }
}

const fn coding(bits: usize, offset: u8, group: usize, block: usize, minimums: bool) -> Coding {
    Coding {
        bits,
        levels: Levels::Offset(offset),
        group,
        block,
        minimums,
    }
}

const fn row(
    name: &'static str,
    gguf_id: u32,
    block_bytes: usize,
    coding: Coding,
    unpack: fn(&[u8], &mut Block),
) -> Description {
    Description {
        name,
        gguf_id,
        block_bytes,
        coding,
        unpack,
        second: None,
        unit: 1.0,
    }
}

const fn table(levels: [i8; 16], block: usize) -> Coding {
    Coding {
        levels: Levels::Table(levels),
        ..coding(4, 0, 32, block, false)
    }
}

/// Codes of three bits for one of these magnitudes, and a fourth for the sign.
const fn signed(magnitudes: &[i8], group: usize) -> Coding {
    let (mut levels, mut code) = ([0; 16], 0);
    while code < magnitudes.len() {
        (levels[code], levels[code + 8]) = (magnitudes[code], -magnitudes[code]);
        code += 1;
    }
    Coding {
        group,
        ..table(levels, 256)
    }
}

const NONLINEAR: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];
/// Twice the values of the E2M1 floats.
const E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
const PAIRED_E2M1: Coding = Coding {
    group: 16,
    ..table(E2M1, 32)
};
const ODD: &[i8] = &[1, 3, 5, 7, 9, 11, 13, 15];
const IQ3: &[i8] = &[4, 12, 20, 28, 36, 44, 52, 62];
const IQ2: &[i8] = &[8, 25, 43];
/// In eighths: -1, 0 and 1, each moved up by one. With the sign they are mirrored.
const IQ1: &[i8] = &[-7, 1, 9];

pub(super) const FORMATS: &[Description] = &[
    row("q4_0", 2, 18, coding(4, 8, 32, 32, false), q4_0),
    row("q4_1", 3, 20, coding(4, 0, 32, 32, true), q4_1),
    row("q5_0", 6, 22, coding(5, 16, 32, 32, false), q5_0),
    row("q5_1", 7, 24, coding(5, 0, 32, 32, true), q5_1),
    row("q8_0", 8, 34, coding(8, 128, 32, 32, false), q8_0),
    row("q2_k", 10, 84, coding(2, 0, 16, 256, true), q2_k),
    row("q3_k", 11, 110, coding(3, 4, 16, 256, false), q3_k),
    row("q4_k", 12, 144, coding(4, 0, 32, 256, true), q4_k),
    row("q5_k", 13, 176, coding(5, 0, 32, 256, true), q5_k),
    row("q6_k", 14, 210, coding(6, 32, 16, 256, false), q6_k),
    row("iq2_xxs", 16, 66, signed(IQ2, 32), iq2_xxs).over(8.0),
    row("iq2_xs", 17, 74, signed(IQ2, 16), iq2_xs).over(8.0),
    row("iq3_xxs", 18, 98, signed(IQ3, 32), iq3_xxs).over(4.0),
    row("iq1_s", 19, 50, signed(IQ1, 32), iq1_s).over(8.0),
    row("iq4_nl", 20, 18, table(NONLINEAR, 32), q4_0),
    row("iq3_s", 21, 110, signed(ODD, 32), iq3_s),
    row("iq2_s", 22, 82, signed(IQ2, 16), iq2_s).over(8.0),
    row("iq4_xs", 23, 136, table(NONLINEAR, 256), iq4_xs),
    row("iq1_m", 29, 56, signed(IQ1, 16), iq1_m).over(8.0),
    row("tq1_0", 34, 54, coding(2, 1, 32, 256, false), tq1_0),
    row("tq2_0", 35, 66, coding(2, 1, 32, 256, false), tq2_0),
    row("mxfp4", 39, 17, table(E2M1, 32), mxfp4),
    row("nvfp4", 40, 36, PAIRED_E2M1, nvfp4::<0>).then(nvfp4::<1>),
];

fn half_at(bytes: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// Reads fields of `WIDTH` bits into bits `shift..` of the codes. GGML stores them in runs of `RUN`
/// bytes, whose lowest fields are the first `RUN` codes, the next fields the next, and so on.
fn fields<const WIDTH: usize, const RUN: usize>(bytes: &[u8], shift: usize, codes: &mut [u8]) {
    let runs = bytes.as_chunks::<RUN>().0.iter();
    for (run, codes) in runs.zip(codes.chunks_exact_mut(RUN * 8 / WIDTH)) {
        for (field, codes) in codes.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            for (code, byte) in codes.iter_mut().zip(run) {
                let bits = (byte >> (field * WIDTH)) & ((1 << WIDTH) - 1);
                *code = (*code & ((1 << shift) - 1)) | (bits << shift);
            }
        }
    }
}

fn q4_0(bytes: &[u8], block: &mut Block) {
    block.factor = half_at(bytes, 0);
    fields::<4, 16>(&bytes[2..18], 0, &mut block.codes);
}

fn q4_1(bytes: &[u8], block: &mut Block) {
    (block.factor, block.minimum_factor) = (half_at(bytes, 0), -half_at(bytes, 2));
    fields::<4, 16>(&bytes[4..20], 0, &mut block.codes);
}

fn q5_0(bytes: &[u8], block: &mut Block) {
    block.factor = half_at(bytes, 0);
    fields::<4, 16>(&bytes[6..22], 0, &mut block.codes);
    fields::<1, 1>(&bytes[2..6], 4, &mut block.codes);
}

fn q5_1(bytes: &[u8], block: &mut Block) {
    (block.factor, block.minimum_factor) = (half_at(bytes, 0), -half_at(bytes, 2));
    fields::<4, 16>(&bytes[8..24], 0, &mut block.codes);
    fields::<1, 1>(&bytes[4..8], 4, &mut block.codes);
}

fn q8_0(bytes: &[u8], block: &mut Block) {
    block.factor = half_at(bytes, 0);
    for (code, byte) in block.codes.iter_mut().zip(&bytes[2..34]) {
        *code = byte ^ 0x80;
    }
}

fn q2_k(bytes: &[u8], block: &mut Block) {
    for (group, byte) in bytes[..16].iter().enumerate() {
        (block.scales[group], block.minimums[group]) = ((byte & 15) as i8, byte >> 4);
    }
    fields::<2, 32>(&bytes[16..80], 0, &mut block.codes);
    (block.factor, block.minimum_factor) = (half_at(bytes, 80), half_at(bytes, 82));
}

/// Scales of six bits less 32, whose low four bits and high two lie in runs of these lengths.
fn split_scales<const LOW: usize, const HIGH: usize>(low: &[u8], high: &[u8]) -> [i8; 16] {
    let mut scales = [0; 16];
    fields::<4, LOW>(low, 0, &mut scales);
    fields::<2, HIGH>(high, 4, &mut scales);
    scales.map(|scale| scale as i8 - 32)
}

fn q3_k(bytes: &[u8], block: &mut Block) {
    fields::<2, 32>(&bytes[32..96], 0, &mut block.codes);
    fields::<1, 32>(&bytes[..32], 2, &mut block.codes);
    block.scales = split_scales::<8, 4>(&bytes[96..104], &bytes[104..108]);
    block.factor = half_at(bytes, 108);
}

/// The 16 bytes that Q4_K and Q5_K begin with.
fn scales_and_minimums(bytes: &[u8], block: &mut Block) {
    (block.factor, block.minimum_factor) = (half_at(bytes, 0), half_at(bytes, 2));
    for i in 0..4 {
        let (scale, minimum, rest) = (bytes[4 + i], bytes[8 + i], bytes[12 + i]);
        block.scales[i] = (scale & 63) as i8;
        block.minimums[i] = minimum & 63;
        block.scales[i + 4] = ((rest & 15) | (scale >> 6 << 4)) as i8;
        block.minimums[i + 4] = (rest >> 4) | (minimum >> 6 << 4);
    }
}

fn q4_k(bytes: &[u8], block: &mut Block) {
    scales_and_minimums(bytes, block);
    fields::<4, 32>(&bytes[16..144], 0, &mut block.codes);
}

fn q5_k(bytes: &[u8], block: &mut Block) {
    scales_and_minimums(bytes, block);
    fields::<4, 32>(&bytes[48..176], 0, &mut block.codes);
    fields::<1, 32>(&bytes[16..48], 4, &mut block.codes);
}

fn q6_k(bytes: &[u8], block: &mut Block) {
    fields::<4, 64>(&bytes[..128], 0, &mut block.codes);
    fields::<2, 32>(&bytes[128..192], 4, &mut block.codes);
    block
        .scales
        .copy_from_slice(bytemuck::cast_slice(&bytes[192..208]));
    block.factor = half_at(bytes, 208);
}

fn iq3_s(bytes: &[u8], block: &mut Block) {
    block.factor = half_at(bytes, 0);
    for (entry, codes) in block.codes.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let high = (bytes[66 + entry / 8] >> (entry % 8)) & 1;
        let digits = grid::IQ3_S[usize::from(u16::from_le_bytes([bytes[2 + entry], high]))];
        *codes = [0, 3, 6, 9].map(|shift| (digits >> shift) as u8 & 7);
    }
    fields::<1, 1>(&bytes[74..106], 3, &mut block.codes);
    block.scales = odd_scales(&bytes[106..110]);
}

/// Scales of four bits, which stand for the odd numbers.
fn odd_scales(bytes: &[u8]) -> [i8; 16] {
    let mut scales = [0; 16];
    fields::<4, 1>(bytes, 0, &mut scales);
    scales.map(|scale| 2 * scale as i8 + 1)
}

/// `count` bits from the bit `start` of little-endian bytes. They lie within two bytes.
fn bits(bytes: &[u8], start: usize, count: usize) -> usize {
    let pair = [bytes[start / 8], bytes[(start + count - 1) / 8]];
    usize::from(u16::from_le_bytes(pair)) >> (start % 8) & ((1 << count) - 1)
}

/// Eight signs from seven: the last makes the count of minuses even.
fn even(signs: usize) -> usize {
    signs | (signs.count_ones() as usize & 1) << 7
}

/// Fills the codes eight at a time, from their digits of `WIDTH` bits and their signs.
fn eights<const WIDTH: usize>(block: &mut Block, entry: impl Fn(usize) -> (u32, usize)) {
    for (index, codes) in block.codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (digits, signs) = entry(index);
        let code = |at: usize| {
            (digits >> (at * WIDTH)) as usize & ((1 << WIDTH) - 1) | (signs >> at & 1) << 3
        };
        *codes = std::array::from_fn(|at| code(at) as u8);
    }
}

fn iq3_xxs(bytes: &[u8], block: &mut Block) {
    block.factor = half_at(bytes, 0);
    eights::<3>(block, |at| {
        let [low, high] =
            [2, 3].map(|first| u32::from(grid::IQ3_XXS[usize::from(bytes[first + 2 * at])]));
        (
            low | high << 12,
            even(bits(&bytes[66 + at / 4 * 4..], at % 4 * 7, 7)),
        )
    });
    (0..8).for_each(|group| block.scales[group] = 2 * (bytes[69 + 4 * group] >> 4) as i8 + 1);
}

fn iq2_xxs(bytes: &[u8], block: &mut Block) {
    block.factor = half_at(bytes, 0);
    eights::<2>(block, |at| {
        let group = &bytes[2 + at / 4 * 8..];
        let digits = grid::IQ2_XXS[usize::from(group[at % 4])];
        (digits.into(), even(bits(&group[4..], at % 4 * 7, 7)))
    });
    (0..8).for_each(|group| block.scales[group] = 2 * (bytes[9 + 8 * group] >> 4) as i8 + 1);
}

fn iq2_xs(bytes: &[u8], block: &mut Block) {
    (block.factor, block.scales) = (half_at(bytes, 0), odd_scales(&bytes[66..74]));
    eights::<2>(block, |at| {
        let pair = &bytes[2 + 2 * at..];
        (
            grid::IQ2_XS[bits(pair, 0, 9)].into(),
            even(bits(pair, 9, 7)),
        )
    });
}

fn iq2_s(bytes: &[u8], block: &mut Block) {
    (block.factor, block.scales) = (half_at(bytes, 0), odd_scales(&bytes[74..82]));
    eights::<2>(block, |at| {
        let entry = usize::from(bytes[2 + at]) | bits(&bytes[66..], 2 * at, 2) << 8;
        (grid::IQ2_S[entry].into(), bytes[34 + at].into())
    });
}

/// Eight values of IQ1, moved up or `down` by an eighth. The latter mirror the former.
fn iq1(low: u8, high: usize, down: usize) -> (u32, usize) {
    let digits = u32::from(grid::IQ1_S[usize::from(low) | high << 8]);
    if down == 1 {
        (0xaaaa - digits, 0xff)
    } else {
        (digits, 0)
    }
}

fn iq1_s(bytes: &[u8], block: &mut Block) {
    block.factor = half_at(bytes, 0);
    let group = |group: usize, start, count| bits(&bytes[34 + 2 * group..], start, count);
    eights::<2>(block, |at| {
        iq1(
            bytes[2 + at],
            group(at / 4, at % 4 * 3, 3),
            group(at / 4, 15, 1),
        )
    });
    (0..8).for_each(|at| block.scales[at] = 2 * group(at, 12, 3) as i8 + 1);
}

/// Each of the last four words holds four scales, and a quarter of the factor.
fn iq1_m(bytes: &[u8], block: &mut Block) {
    let (high, words) = (&bytes[32..48], &bytes[48..56]);
    let quarters = (0..4).map(|word| bits(words, 16 * word + 12, 4) << (4 * word));
    block.factor = f16::from_bits(quarters.sum::<usize>() as u16);
    block.scales = std::array::from_fn(|at| 2 * bits(words, at / 4 * 16 + at % 4 * 3, 3) as i8 + 1);
    eights::<2>(block, |at| {
        iq1(bytes[at], bits(high, 4 * at, 3), bits(high, 4 * at + 3, 1))
    });
}

fn iq4_xs(bytes: &[u8], block: &mut Block) {
    block.factor = half_at(bytes, 0);
    block.scales = split_scales::<1, 1>(&bytes[4..8], &bytes[2..4]);
    fields::<4, 16>(&bytes[8..136], 0, &mut block.codes);
}

/// A byte is a fraction of 256, whose digits in base 3 are codes, in runs as for [`fields`].
fn tq1_0(bytes: &[u8], block: &mut Block) {
    let mut codes = block.codes.iter_mut();
    for (run, digits) in [(&bytes[..32], 5), (&bytes[32..48], 5), (&bytes[48..52], 4)] {
        for power in &[1, 3, 9, 27, 81][..digits] {
            for (byte, code) in run.iter().zip(&mut codes) {
                *code = ((u16::from(byte.wrapping_mul(*power)) * 3) >> 8) as u8;
            }
        }
    }
    block.factor = half_at(bytes, 52);
}

fn tq2_0(bytes: &[u8], block: &mut Block) {
    fields::<2, 32>(&bytes[..64], 0, &mut block.codes);
    block.factor = half_at(bytes, 64);
}

/// The factor is a power of two, which is exact from 2^-24 to 2^15. A smaller one becomes 0.
fn mxfp4(bytes: &[u8], block: &mut Block) {
    block.factor = f16::from_f32(f32::from_bits(u32::from(bytes[0]) << 23) / 2.0);
    fields::<4, 16>(&bytes[1..17], 0, &mut block.codes);
}

/// Four unsigned E4M3 factors, whose NaN stands for 0, then the codes of their groups.
fn nvfp4<const HALF: usize>(bytes: &[u8], block: &mut Block) {
    // With the same bits, an `f16` is 256 times as small. The levels are twice as large.
    let factor = |byte: u8| match byte {
        0x7f => f16::ZERO,
        _ => f16::from_f32(f16::from_bits(u16::from(byte & 0x7f) << 7).to_f32() * 128.0),
    };
    (block.factor, block.minimum_factor) = (factor(bytes[2 * HALF]), factor(bytes[2 * HALF + 1]));
    fields::<4, 8>(&bytes[4 + 16 * HALF..][..16], 0, &mut block.codes);
}
