//! Seeded random graphs under random targets, with and without fusion.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use tensorkiln_ir::{
    Builder, DType, Dim, Function, Gpu, Op, Pairing, Reducer, Target, Tensor, Type,
};

use crate::case::{Case, input, linear, seeded, vector, weight_types};
use crate::harness::{check_on, full};
use crate::plan;
use crate::targets::{GPU, MACHINES, Machine, REDUCTIONS};

const ROWS: usize = 9;
const WIDTHS: [usize; 8] = [1, 2, 6, 7, 32, 48, 96, 256];

/// Grows a graph of float tensors whose first axis is `rows`, and whose values stay moderate.
struct Generator<'g> {
    builder: &'g Builder,
    random: StdRng,
    rows: Dim,
    pool: Vec<Tensor<'g>>,
    names: usize,
}

impl<'g> Generator<'g> {
    fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    fn name(&mut self) -> String {
        self.names += 1;
        format!("n{}", self.names)
    }

    fn input(&mut self, shape: &[usize]) -> Tensor<'g> {
        let dtype = self.choose(&[DType::F32, DType::F32, DType::F16, DType::BF16]);
        input(self.builder, &self.name(), dtype, self.rows, shape)
    }

    /// Mostly a recent tensor, so that chains form, but sometimes an old one with other readers.
    fn operand(&mut self) -> Tensor<'g> {
        let reach = self.choose(&[1, 1, 3, 100]).min(self.pool.len());
        self.pool[self.pool.len() - 1 - self.random.random_range(0..reach)]
    }

    /// A tensor that broadcasts to the shape of `x`.
    fn partner(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let alike: Vec<Tensor> = (self.pool.iter().copied())
            .filter(|y| y.shape() == x.shape() && y.value() != x.value())
            .collect();
        match self.random.random_range(0..8) {
            0 => vector(x, &self.name()),
            1 => x.reduce(Reducer::Max),
            2 => x.scalar(0.75),
            3..7 if !alike.is_empty() => self.choose(&alike),
            _ => self.input(&x.ty().bounds()[1..]),
        }
    }

    fn linear(&mut self, x: Tensor<'g>, columns: usize) -> Tensor<'g> {
        let fits = |dtype: &DType| x.width().bound.is_multiple_of(dtype.block());
        let dtype = self.choose(&weight_types().filter(fits).collect::<Vec<_>>());
        linear(x, &self.name(), dtype, columns) * 4.0
    }

    fn grow(&mut self) -> Tensor<'g> {
        let x = self.operand();
        let (shape, width) = (x.ty().bounds(), x.width().bound);
        let (rank, small) = (shape.len(), x.ty().count() < 4096);
        let axis = self.random.random_range(1..rank);
        match self.random.random_range(0..22) {
            0 | 1 => self.choose(&[
                Tensor::silu,
                Tensor::tanh,
                Tensor::gelu,
                Tensor::sin,
                Tensor::abs,
            ])(x),
            2..5 => {
                use Function::*;
                x.map(
                    self.choose(&[Add, Add, Sub, Mul, Min, Max]),
                    &[self.partner(x)],
                )
            }
            5 => x
                .map(Function::Less, &[self.partner(x)])
                .select(x, self.partner(x)),
            6 => x.rms_norm(self.choose(&[1e-2, 0.5])),
            7 => x.layer_norm(0.1),
            8 => x.softmax(),
            9 => x.reduce(self.choose(&[Reducer::Sum, Reducer::Max])).tanh(),
            10 => x.cast(self.choose(&[DType::F16, DType::BF16])),
            11 if rank > 2 => x.join_heads(),
            11 | 12 if rank < 4 => {
                let sizes: Vec<usize> = (1..=width).filter(|size| width % size == 0).collect();
                x.heads(self.choose(&sizes))
            }
            12 | 13 => {
                // The rows may move too, as long as they come back.
                let mut axes: Vec<usize> = (0..rank).collect();
                axes.shuffle(&mut self.random);
                let moved = x.permute(&axes).softmax();
                let mut back: Vec<usize> = (0..rank).collect();
                back.sort_by_key(|&axis| axes[axis] != 0);
                moved.permute(&back)
            }
            14 => {
                let start = self.random.random_range(0..shape[axis]);
                x.slice(
                    axis,
                    start,
                    self.random.random_range(1..=shape[axis] - start),
                )
            }
            15 if small => x.concat(self.partner(x).broadcast(x.shape()), axis),
            16 => x.gather(input(
                self.builder,
                &self.name(),
                DType::I32,
                self.rows,
                &[],
            )),
            17 => {
                let ty = Type::new(self.choose(&[DType::F32, DType::F16]), shape);
                let (state, slots) = (
                    self.builder.state(&self.name(), ty),
                    self.builder.iota(self.rows),
                );
                let before = state.gather(slots);
                let after = state.scatter((ROWS - 1) as f64 - slots, x);
                before - after.gather(slots)
            }
            18 if rank == 3 && width > 1 => {
                let pairs = self.random.random_range(1..=width / 2);
                let angles = self.input(&[pairs]);
                x.rope(
                    self.choose(&[Pairing::Adjacent, Pairing::Halves]),
                    angles.cos(),
                    angles.sin(),
                )
            }
            19 => x + self.linear(x, width),
            _ => {
                let columns = self.choose(&WIDTHS[..if small && rank == 2 { 8 } else { 5 }]);
                let product = self.linear(x, columns);
                if self.random.random() {
                    product
                } else {
                    product.silu() * self.linear(x, columns)
                }
            }
        }
    }
}

fn case(seed: usize, fuse: bool) -> Case {
    let name = format!("random/{seed}/{}", if fuse { "fused" } else { "plain" });
    let mut case = Case::new(name, |builder| {
        let mut generator = Generator {
            builder,
            random: seeded(seed),
            rows: builder.symbol("rows", ROWS),
            pool: Vec::new(),
            names: 0,
        };
        let width = generator.choose(&WIDTHS[2..]);
        generator.pool = vec![generator.input(&[width])];
        for _ in 0..generator.random.random_range(3..14) {
            let tensor = generator.grow();
            generator.pool.push(tensor);
        }
        let last = generator.pool.len() - 1;
        for (index, &tensor) in generator.pool.iter().enumerate() {
            if index == last || generator.random.random_ratio(1, 4) {
                builder.output(&format!("out{index}"), tensor);
            }
        }
    });
    let buckets = if seed.is_multiple_of(2) {
        &[1, ROWS][..]
    } else {
        &[ROWS]
    };
    (case.options.fuse, case.chaotic) = (fuse, true);
    case.rows(buckets, &[5, 1, 0, ROWS])
}

/// The GPU with some reductions, and at times with too little memory or small buffers.
fn gpu(random: &mut StdRng) -> Option<Machine> {
    let (mut name, mut gpu) = ("vulkan".to_string(), GPU.as_ref()?.1.clone());
    for (reduction, reduce) in REDUCTIONS.iter().filter(|_| random.random_ratio(1, 4)) {
        reduce(&mut gpu);
        name = format!("{name}-{reduction}");
    }
    if random.random_ratio(1, 4) {
        gpu.memory = random.random_range(8..128) << 10;
        name += "-small";
    }
    if random.random_ratio(1, 4) {
        gpu.max_buffer = random.random_range(8..64) << 10;
        name += "-small-buffers";
    }
    Some(Machine::with_gpus(&name, vec![gpu]))
}

#[test]
fn random_graphs() {
    let cpus: Vec<&Machine> = MACHINES
        .iter()
        .filter(|m| m.target.gpus.is_empty())
        .collect();
    let (graphs, on_gpu) = if full() { (1000, 200) } else { (150, 10) };
    check_on((0..graphs).flat_map(|seed| {
        let mut random = seeded(("target", seed));
        let mut machines = vec![cpus[random.random_range(0..cpus.len())].clone()];
        machines.extend(gpu(&mut random).filter(|_| seed < on_gpu));
        [true, false].map(|fuse| (case(seed, fuse), machines.clone()))
    }));
}

/// Two versions of `gpu`, which each refuse some of a case's weights. The CPU gets what both do.
fn scattered(case: &Case, gpu: &Gpu, random: &mut StdRng) -> Vec<Gpu> {
    let plan = tensorkiln::lower(
        &case.graph,
        &Target::built_in("h100").unwrap(),
        &case.options,
    );
    let plan = plan.unwrap();
    let dispatches = tensorkiln::dispatches(&plan, &plan.schedules[0]);
    let is_read = |name: &&String| dispatches.iter().any(|d| d.reads.contains(&name.as_str()));
    let weights = case.graph.nodes.iter().filter_map(|node| match &node.op {
        Op::Weight { name } => Some(name),
        _ => None,
    });
    let patterns = Vec::from_iter(weights.filter(is_read).map(|name| format!("^{name}$")));
    let version = |_| Gpu {
        unified: random.random(),
        without: Vec::from_iter(patterns.iter().filter(|_| random.random()).cloned()),
        barrier_nanoseconds: 0,
        ..gpu.clone()
    };
    (0..2).map(version).collect()
}

#[test]
fn random_graphs_over_three_devices() {
    let (mut target, mut busy) = (Target::built_in("h100").unwrap(), Vec::new());
    let h100 = target.gpus[0].clone();
    for seed in 0..if full() { 3000 } else { 300 } {
        let case = case(seed, seed % 3 > 0);
        target.gpus = scattered(&case, &h100, &mut seeded(seed));
        let plan = tensorkiln::lower(&case.graph, &target, &case.options).unwrap();
        assert_eq!(plan::faults(&plan), [""; 0], "{}", case.name);
        if (target.devices()).all(|device| plan.kernels.iter().any(|k| k.device == device)) {
            busy.push((seed, case));
        }
    }
    assert!(busy.len() >= 20, "only {} graphs use them all", busy.len());
    let Some((_, gpu)) = &*GPU else { return };
    busy.truncate(if full() { 100 } else { 2 });
    check_on(busy.into_iter().map(|(seed, case)| {
        let gpus = scattered(&case, gpu, &mut seeded(seed));
        (case, vec![Machine::with_gpus("three-devices", gpus)])
    }));
}
