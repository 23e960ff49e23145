//! Fills a template with constants, shared memory and hooks.

use std::fmt::Display;

use tensorkiln_ir::Extent;

use crate::unroll::unrolled;
use crate::{Job, hooks};

macro_rules! templates {
    ($($name:literal),* $(,)?) => {
        &[$((concat!($name, ".glsl"), include_str!(concat!("glsl/", $name, ".glsl")))),*]
    };
}

const TEMPLATES: &[(&str, &str)] = templates![
    "attention",
    "attention_common",
    "attention_fragments",
    "attention_pieces",
    "attention_shared",
    "chain",
    "common",
    "convolution",
    "dot",
    "dot_input",
    "dot_stage",
    "functions",
    "halves",
    "input",
    "lookup",
    "loops",
    "matrices",
    "matrix",
    "matrix_fragments",
    "matrix_shared",
    "matrix_stage",
    "product",
    "recurrence",
    "routes",
    "states",
    "weights",
];

/// One dispatch, ready for a GLSL compiler.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// A whole compute shader.
    pub glsl: String,
    /// The workgroups along each axis.
    pub groups: [u32; 3],
    /// See [`Launch::chained`](tensorkiln_ir::Launch).
    pub chained: bool,
}

pub(crate) struct Shader<'j> {
    job: Job<'j>,
    template: &'static str,
    threads: usize,
    groups: usize,
    chained: bool,
    defines: Vec<String>,
    /// The declarations of its shared arrays.
    shared: String,
    shared_bytes: usize,
}

impl<'j> Shader<'j> {
    pub(crate) fn new(job: Job<'j>, template: &'static str, threads: usize, groups: usize) -> Self {
        let shader = Shader {
            job,
            template,
            threads,
            groups,
            chained: false,
            defines: Vec::new(),
            shared: String::new(),
            shared_bytes: 0,
        };
        let [x, y, _] = shader.grid();
        let subgroup = job.gpu.subgroup.unwrap_or(1);
        shader.numbers(&[
            ("THREADS", threads),
            ("SUBGROUP", subgroup),
            ("GROUPS_X", x),
            ("GROUPS_Y", y),
        ])
    }

    /// Does without barriers if the dispatch is `short`. That saves a microsecond or two, but its
    /// inputs are not cached, and each workgroup spends some time on the counter.
    pub(crate) fn chain(mut self, short: bool) -> Self {
        self.chained = short && self.job.gpu.in_order && self.groups <= 4 * self.job.gpu.units;
        self
    }

    pub(crate) fn define(mut self, name: &str, value: impl Display) -> Self {
        self.defines.push(format!("#define {name} {value}\n"));
        self
    }

    pub(crate) fn numbers(self, numbers: &[(&str, usize)]) -> Self {
        numbers
            .iter()
            .fold(self, |shader, (name, value)| shader.define(name, value))
    }

    pub(crate) fn extent(self, name: &str, extent: Extent) -> Self {
        let value = length(self.job, extent);
        self.define(name, value)
    }

    /// A value for each part of a kernel. Templates index it by constants, so it folds away.
    pub(crate) fn table(
        mut self,
        name: &str,
        values: impl IntoIterator<Item = impl Display>,
    ) -> Self {
        self.defines.push(table(name, values));
        self
    }

    /// The table `FIRST_GROUP`, from the workgroups of each part.
    pub(crate) fn part_groups(self, groups: &[usize]) -> Self {
        let firsts = (0..=groups.len()).map(|part| groups[..part].iter().sum::<usize>());
        self.table("FIRST_GROUP", firsts)
    }

    /// Declares an array in shared memory. Its name in capitals says that it exists.
    pub(crate) fn shared(mut self, element: &str, name: &str, count: usize) -> Self {
        let words = element
            .chars()
            .last()
            .and_then(|last| last.to_digit(10))
            .unwrap_or(1);
        // Mesa packs arrays in the order of their use, and reads a vector whole only if it is aligned.
        let length = count.next_multiple_of(4 / words as usize);
        self.shared_bytes += 4 * words as usize * length;
        self.shared += &format!("shared {element} {name}[{length}];\n");
        self.define(&name.to_uppercase(), count)
    }

    /// The `[m, n, k]` of `matrices.glsl`, and whether its operands are filled in registers.
    pub(crate) fn matrices(self, [m, n, k]: [usize; 3], fragments: bool) -> Self {
        self.numbers(&[
            ("M", m),
            ("N", n),
            ("K", k),
            ("FRAGMENTS", fragments.into()),
        ])
    }

    /// Makes room for sums across more threads than a subgroup has.
    pub(crate) fn exchange(self, wanted: bool) -> Self {
        let subgroups = self.threads / self.job.gpu.subgroup.unwrap_or(1);
        if wanted && subgroups > 1 {
            self.shared("float", "exchanged", subgroups)
        } else {
            self
        }
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    pub(crate) fn grid(&self) -> [usize; 3] {
        let most = self.job.gpu.max_groups.max(1);
        let lines = self.groups.div_ceil(most).max(1);
        let planes = lines.div_ceil(most);
        [self.groups.div_ceil(lines), lines.div_ceil(planes), planes]
    }

    pub(crate) fn source(&self) -> Source {
        let (chained, defines) = (u8::from(self.chained), self.defines.concat());
        let mut glsl = format!("#version 460\n#define CHAINED {chained}\n{defines}");
        self.expand(self.template, &mut glsl);
        let glsl = unrolled(&glsl);
        Source {
            glsl,
            groups: self.grid().map(|count| count as u32),
            chained: self.chained,
        }
    }

    fn expand(&self, name: &str, glsl: &mut String) {
        match name {
            "shared" => glsl.push_str(&self.shared),
            "hooks" => glsl.push_str(&hooks::hooks(self.job)),
            _ => {
                let (_, text) = TEMPLATES
                    .iter()
                    .find(|(known, _)| *known == name)
                    .expect("the template is listed");
                for line in text.lines() {
                    match line.strip_prefix("#include ") {
                        Some(included) => self.expand(included.trim_matches('"'), glsl),
                        None => glsl.extend([line, "\n"]),
                    }
                }
            }
        }
    }
}

pub(crate) fn table(name: &str, values: impl IntoIterator<Item = impl Display>) -> String {
    let mut values: Vec<String> = values
        .into_iter()
        .map(|value| format!("uint({value})"))
        .collect();
    let last = values.pop().unwrap_or("0u".into());
    let others = values
        .iter()
        .enumerate()
        .filter(|(_, value)| **value != last);
    let others: String = others
        .map(|(index, value)| format!("(i) == {index} ? {value} : "))
        .collect();
    format!("#define {name}(i) ({others}{last})\n")
}

/// An extent in this run, as a `uint`.
pub(crate) fn length(job: Job<'_>, extent: Extent) -> String {
    match extent.symbol.filter(|&symbol| job.bucket.0[symbol] > 1) {
        Some(symbol) => format!("({}u * Lengths(lengths).at[{symbol}])", extent.factor),
        None => format!("{}u", extent.factor),
    }
}
