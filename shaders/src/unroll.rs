//! Writes out the loops that templates mark `[[unroll]]`.
//!
//! To a driver the mark is a hint, which it drops for a large body. The arrays that the loop indexes
//! then leave the registers, and the kernel takes several times as long. So a loop from 0 is written
//! out here, if its end is made of numbers and defines and its body has no `break` or `continue`.

use std::collections::HashMap;

type Numbers<'t> = HashMap<&'t str, usize>;

pub(crate) fn unrolled(glsl: &str) -> String {
    let lines: Vec<&str> = glsl.lines().collect();
    let numbers = lines.iter().filter_map(|line| {
        let (name, value) = line.strip_prefix("#define ")?.split_once(' ')?;
        Some((name, value.parse().ok()?))
    });
    let mut text = String::new();
    write(&lines, &numbers.collect(), &mut text);
    text
}

fn write(mut lines: &[&str], numbers: &Numbers<'_>, text: &mut String) {
    while let Some(line) = lines.first() {
        let Some(found) = Loop::at(lines, numbers) else {
            text.extend([line, "\n"]);
            lines = &lines[1..];
            continue;
        };
        for index in 0..found.count {
            *text += &format!("{{ const uint {} = {index};\n", found.counter);
            write(&found.body, numbers, text);
            *text += "}\n";
        }
        lines = &lines[found.lines..];
    }
}

struct Loop<'t> {
    counter: &'t str,
    count: usize,
    body: Vec<&'t str>,
    /// How many lines it takes.
    lines: usize,
}

impl<'t> Loop<'t> {
    /// The loop that starts on the first line. Its body is the rest of that line, or a block whose
    /// last brace stands under the mark.
    fn at(lines: &[&'t str], numbers: &Numbers<'_>) -> Option<Self> {
        let (indent, head) = lines[0].split_once("[[unroll]] for (uint ")?;
        let (counter, rest) = head.split_once(" = 0; ")?;
        let (end, rest) = rest.split_once(" < ")?.1.split_once("; ")?;
        let (body, lines) = match rest.split_once("++) ")?.1 {
            "{" => {
                let last = lines
                    .iter()
                    .position(|line| line.strip_prefix(indent) == Some("}"))?;
                (lines[1..last].to_vec(), last + 1)
            }
            statement => (vec![statement], 1),
        };
        let jumps = |line: &&str| line.contains("break;") || line.contains("continue;");
        let count = evaluate(end, numbers)?;
        (indent.trim().is_empty() && !body.iter().any(jumps)).then_some(Loop {
            counter,
            count,
            body,
            lines,
        })
    }
}

/// The value of a chain of products and quotients.
fn evaluate(text: &str, numbers: &Numbers<'_>) -> Option<usize> {
    let value = |word: &str| word.parse().ok().or(numbers.get(word).copied());
    match text.rsplitn(3, ' ').collect::<Vec<_>>()[..] {
        [word] => value(word),
        [word, "*", rest] => Some(evaluate(rest, numbers)? * value(word)?),
        [word, "/", rest] => evaluate(rest, numbers)?.checked_div(value(word)?),
        _ => None,
    }
}

#[test]
fn only_loops_of_a_known_length_are_written_out() {
    let head = "#define N 4\n";
    let known = "[[unroll]] for (uint i = 0; i < N / 2; i++) {\n  [[unroll]] for (uint j = 0; j < 1; j++) f(i, j);\n}\n";
    let copy = |i| format!("{{ const uint i = {i};\n{{ const uint j = 0;\nf(i, j);\n}}\n}}\n");
    assert_eq!(
        unrolled(&[head, known].concat()),
        [head.into(), copy(0), copy(1)].concat()
    );
    for kept in [
        "[[unroll]] for (uint i = 0; i < count; i++) f(i);\n",
        "[[unroll]] for (uint i = 0; i < 2; i++) if (f(i)) break;\n",
    ] {
        assert_eq!(unrolled(kept), kept);
    }
}
