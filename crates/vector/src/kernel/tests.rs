//! Holds every instruction set of this CPU equal to the scalar one, bit for bit.

use rand::prelude::*;

use super::*;

fn assert_all_agree<T: PartialEq + std::fmt::Debug>(seed: u64, run: impl Fn(&Kernels) -> T) -> T {
    let expected = run(&scalar::KERNELS);
    for kernels in supported() {
        assert_eq!(run(kernels), expected, "{}, seed {seed}", kernels.name);
    }
    expected
}

/// Values of one magnitude, anywhere from subnormal squares up to the norm limit.
fn floats(rng: &mut StdRng, count: usize) -> Vec<f32> {
    let magnitude = *[1e-40, 1e-20, 1.0, 1.0, 255.0, 1e16].choose(rng).unwrap();
    (0..count).map(|_| if rng.random_ratio(1, 8) { 0.0 } else { rng.random_range(-1.0..1.0) * magnitude }).collect()
}

fn all_sums<T>(sums: &Sums<T>, a: &[f32], b: &[T], limits: [f32; 2]) -> [u32; 5] {
    let (product, square) = sums.product_and_square(a, b);
    let [part, whole] = limits.map(|limit| sums.squared_distance(a, b, limit));
    [part, whole, product, square, sums.product(a, b)].map(f32::to_bits)
}

/// By the definition of the format.
fn widen(bits: u16) -> f32 {
    let (exponent, fraction) = (i32::from(bits >> 10 & 31), f32::from(bits & 1023) / 1024.0);
    let size = if exponent == 0 { fraction / 16_384.0 } else { (1.0 + fraction) * 2.0_f32.powi(exponent - 15) };
    if bits >> 15 == 1 { -size } else { size }
}

#[test]
fn sums_over_halves_equal_those_over_the_same_values_as_floats() {
    let finite = Vec::from_iter((0..=u16::MAX).filter(|bits| bits >> 10 & 31 != 31));
    let rng = &mut StdRng::seed_from_u64(0);
    let each_alone = finite.iter().map(|&bits| vec![bits]);
    let mixed = Vec::from_iter((1..800).map(|count| Vec::from_iter(finite.sample(rng, count).copied())));
    for (number, halves) in (0..).zip(each_alone.chain(mixed)) {
        let (query, widened) = (floats(rng, halves.len()), Vec::from_iter(halves.iter().copied().map(widen)));
        let limits = [rng.random_range(0.0..1e10), f32::INFINITY];
        let sums = assert_all_agree(number, |kernels| all_sums(&kernels.halves, &query, &halves, limits));
        assert_eq!(sums, all_sums(&scalar::KERNELS.floats, &query, &widened, limits), "{halves:?}");
    }
}

#[test]
fn bounds_agree_whatever_the_terms_hold() {
    for seed in 0..2000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (sums, terms): ([u16; BLOCK_ROWS], [u8; TERM_BYTES]) = (rng.random(), rng.random());
        let [cell, step, floor, margin, limit] = floats(&mut rng, 5)[..] else { unreachable!() };
        let keys = Vec::from_iter((0..seed % 100).map(|_| rng.random_range(0..50) << 26));
        let (.., lowest) = assert_all_agree(seed, |kernels| {
            let mut bounds = [0.0; BLOCK_ROWS];
            let within = kernels.bounds(&sums, &terms, &Coefficients { cell, step, floor, margin }, limit, &mut bounds);
            assert!((0..BLOCK_ROWS).all(|row| (bounds[row] <= limit) == (within >> row & 1 == 1)), "seed {seed}");
            (bounds.map(f32::to_bits), kernels.first_lowest(&keys))
        });
        assert_eq!(lowest, (0..keys.len()).min_by_key(|&at| keys[at]).unwrap_or(0));
    }
}

#[test]
fn float_sums_agree() {
    for seed in 0..3000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let dimensions = 1 + seed as usize % 800;
        let (a, b) = (floats(&mut rng, dimensions), floats(&mut rng, dimensions));
        let whole = scalar::KERNELS.floats.squared_distance(&a, &b, f32::INFINITY);
        let limit = whole * rng.random_range(0.0..1.5);
        let [part, ..] = assert_all_agree(seed, |kernels| all_sums(&kernels.floats, &a, &b, [limit, whole]));
        let part = f32::from_bits(part);
        assert!(part == whole || (limit < part && part < whole), "seed {seed}");
    }
}

#[test]
fn centroid_products_agree() {
    for seed in 0..300 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (dimensions, cells) = (QUAD * rng.random_range(1..40), GROUP * rng.random_range(1..4));
        let values = if seed % 10 == 0 { vec![-1.0; dimensions] } else { floats(&mut rng, dimensions) };
        let lowest = if seed % 5 == 0 { 127 } else { 0 };
        let centroids: Vec<u8> = (0..dimensions * cells).map(|_| rng.random_range(lowest..128)).collect();
        assert_all_agree(seed, |kernels| {
            let (mut point, mut products) = (vec![0; dimensions], vec![0; cells]);
            let step = kernels.narrow(&values, &mut point);
            kernels.centroid_products(&point, &centroids, &mut products);
            (step.to_bits(), point, products)
        });
    }
}

#[test]
fn codes_and_tables_agree_and_sums_fit() {
    for seed in 0..200 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (groups, width) = (*[1, 2, 13, 60].choose(&mut rng).unwrap(), rng.random_range(1..5));
        let point = floats(&mut rng, groups * width * GROUP).as_chunks().0.to_vec();
        let words = floats(&mut rng, groups * width * GROUP * WORDS).as_chunks().0.to_vec();
        let cost = if seed % 2 == 0 { Cost::SquaredDistance } else { Cost::NegatedProduct };
        let (_, table, _) = assert_all_agree(seed, |kernels| {
            let (mut code, mut table) = (vec![0; groups * GROUP], vec![0; groups * GROUP * WORDS]);
            kernels.nearest_words(&point, &words, &mut code);
            let scale = kernels.lookup_table(&point, &words, cost, &mut table);
            (code, table, scale)
        });
        let worst: u32 = table.chunks(WORDS).map(|costs| u32::from(*costs.iter().max().unwrap())).sum();
        assert!(worst <= u32::from(u16::MAX), "seed {seed}");
    }
}

#[test]
fn estimates_agree() {
    for seed in 0..500 {
        let mut rng = StdRng::seed_from_u64(seed);
        let subspaces = 4 * rng.random_range(1..=64);
        let mut bytes = || (0..subspaces * 16).map(|_| rng.random()).collect::<Vec<u8>>();
        let (table, block) = (bytes(), bytes());
        let mut sums = [0; BLOCK_ROWS];
        scalar::KERNELS.estimate(&table, &block, &block, 0, &mut sums);
        let limit = *sums.choose(&mut rng).unwrap();
        assert_all_agree(seed, |kernels| {
            let mut sums = [0; BLOCK_ROWS];
            (kernels.estimate(&table, &block, &block, limit, &mut sums), sums)
        });
    }
}
