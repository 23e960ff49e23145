//! Sampling and streaming, against plain versions that sort and that see the whole text.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tensorkiln_engine::{Distribution, Writer};
use tensorkiln_ir::language::Sampling;

/// Each token's probability, by transformers' definitions of the filters.
fn by_sorting(logits: &[f32], sampling: &Sampling) -> Vec<f64> {
    let mut order: Vec<usize> = (0..logits.len())
        .filter(|&id| logits[id].is_finite())
        .collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    if sampling.top_k > 0 {
        order.truncate(sampling.top_k);
    }
    let best = logits[order[0]];
    let weight = |id: usize| f64::from((logits[id] - best) / sampling.temperature).exp();
    let total: f64 = order.iter().map(|&id| weight(id)).sum();
    let (mut weights, mut better) = (vec![0.0; logits.len()], 0.0);
    for id in order {
        let in_nucleus = better == 0.0 || better < f64::from(sampling.top_p) * total;
        if in_nucleus && weight(id) >= sampling.min_p.into() {
            weights[id] = weight(id);
        }
        better += weight(id);
    }
    let kept: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / kept).collect()
}

fn row(random: &mut SmallRng, length: usize) -> Vec<f32> {
    let mut logits: Vec<f32> = (0..length)
        .map(|_| random.random::<f32>().powi(9) * 7.0 - 30.0)
        .collect();
    (logits[3], logits[length - 2]) = (f32::NAN, f32::NEG_INFINITY);
    logits
}

#[test]
fn draws_follow_the_filtered_distribution() {
    const DRAWS: f64 = 40_000.0;
    let mut random = SmallRng::seed_from_u64(1);
    for (length, temperature, top_k, top_p, min_p) in [
        (1003, 1.0, 0, 1.0, 0.0),
        (1003, 0.05, 0, 1.0, 0.0),
        (1003, 3.0, 5, 1.0, 0.0),
        (1003, 1.0, 40, 0.5, 0.0),
        (1003, 0.7, 0, 0.9, 0.0),
        (1003, 1.0, 0, 0.1, 0.0),
        (1003, 1.0, 0, 0.0, 0.0),
        (1003, 1.0, 0, 0.95, 0.3),
        (1003, 1.0, 0, 1.0, 1.0),
        (7, 2.0, 100, 1.0, 0.0),
    ] {
        let sampling = Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            ..Sampling::default()
        };
        let logits = row(&mut random, length);
        let distribution = Distribution::new(&logits).unwrap();
        let mut counts = vec![0.0; length];
        for _ in 0..DRAWS as usize {
            counts[distribution.draw(&sampling, &mut random) as usize] += 1.0;
        }
        for (id, probability) in by_sorting(&logits, &sampling).into_iter().enumerate() {
            let (expected, found) = (probability * DRAWS, counts[id]);
            let allowed = if probability > 0.0 {
                5.0 * expected.sqrt() + 3.0
            } else {
                0.0
            };
            assert!(
                (found - expected).abs() <= allowed,
                "{sampling:?}: {id}: {found}, {expected}"
            );
        }
    }
}

#[test]
fn the_best_tokens_and_their_probabilities_are_exact() {
    let mut random = SmallRng::seed_from_u64(2);
    let logits = row(&mut random, 50_021);
    let distribution = Distribution::new(&logits).unwrap();
    let exact = by_sorting(&logits, &Sampling::default());
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| exact[b].total_cmp(&exact[a]));
    let best = distribution.best(20);
    assert_eq!(
        Vec::from_iter(best.iter().map(|&(id, _)| id as usize)),
        order[..20]
    );
    for (id, logit) in best {
        let found = f64::from(logit - distribution.normalizer());
        assert!((found - exact[id as usize].ln()).abs() < 1e-5);
    }
    let greedy = Sampling {
        temperature: 0.0,
        ..Sampling::default()
    };
    assert_eq!(distribution.draw(&greedy, &mut random) as usize, order[0]);
    assert!(Distribution::new(&[f32::NAN, f32::NEG_INFINITY]).is_none());
    assert!(Distribution::new(&[0.0, f32::INFINITY]).is_none());
}

#[test]
fn text_cut_anywhere_ends_before_its_stop_string() {
    let mut random = SmallRng::seed_from_u64(3);
    let pieces: [&[u8]; 6] = [
        b"a",
        b"b",
        "é".as_bytes(),
        "🦀".as_bytes(),
        b"\xff",
        b"\xf0\x9f",
    ];
    let stops = ["aab".to_string(), "é🦀b".to_string()];
    for _ in 0..5000 {
        let picks = (0..random.random_range(0..24)).map(|_| pieces[random.random_range(0..6)]);
        let bytes = picks.collect::<Vec<_>>().concat();
        let whole = String::from_utf8_lossy(&bytes);
        let end = stops.iter().filter_map(|stop| whole.find(stop)).min();

        let (mut writer, mut text, mut stopped) = (Writer::default(), String::new(), false);
        for token in bytes.chunks(random.random_range(1..5)) {
            let (more, stop) = writer.write(token, &stops);
            text += &more;
            stopped = stop.is_some();
            if stopped {
                break;
            }
        }
        if !stopped {
            text += &writer.finish();
        }
        assert_eq!(
            (&*text, stopped),
            (&whole[..end.unwrap_or(whole.len())], end.is_some())
        );
    }
}
