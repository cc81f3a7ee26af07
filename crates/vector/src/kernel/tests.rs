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

#[test]
fn float_sums_agree() {
    for seed in 0..3000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let dimensions = 1 + seed as usize % 800;
        let (a, b) = (floats(&mut rng, dimensions), floats(&mut rng, dimensions));
        let whole = scalar::KERNELS.squared_distance(&a, &b, f32::INFINITY);
        let limit = whole * rng.random_range(0.0..1.5);
        let [part, ..] = assert_all_agree(seed, |kernels| {
            let (product, square) = kernels.product_and_square(&a, &b);
            let (part, whole) = (kernels.squared_distance(&a, &b, limit), kernels.squared_distance(&a, &b, whole));
            [part, whole, product, square, kernels.product(&a, &b)].map(f32::to_bits)
        });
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
        let (_, table) = assert_all_agree(seed, |kernels| {
            let (mut code, mut table) = (vec![0; groups * GROUP], vec![0; groups * GROUP * WORDS]);
            kernels.nearest_words(&point, &words, &mut code);
            kernels.lookup_table(&point, &words, cost, &mut table);
            (code, table)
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
        scalar::KERNELS.estimate(&table, &block, 0, &mut sums);
        let limit = *sums.choose(&mut rng).unwrap();
        assert_all_agree(seed, |kernels| {
            let mut sums = [0; BLOCK_ROWS];
            (kernels.estimate(&table, &block, limit, &mut sums), sums)
        });
    }
}
