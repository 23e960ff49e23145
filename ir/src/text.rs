//! The text form of a graph: a symbol, a node or an output on each line.
//!
//! ```text
//! symbol rows <= 64
//! %x = input name="x" : f32[rows, 16]
//! %y = rms_norm %x epsilon=1e-5     # the type may be left out where it follows
//! output "y" = %y
//! ```

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use crate::graph::Verifier;
use crate::{Dim, Graph, GraphError, Node, Op, Symbol, Type, Value};

/// An op's name and attributes, as serde spells them.
fn spelling(op: &Op) -> (String, Map<String, Json>) {
    match json!(op) {
        Json::Object(entries) => match entries.into_iter().next() {
            Some((name, Json::Object(attributes))) => (name, attributes),
            _ => unreachable!("an op with attributes is a struct variant"),
        },
        name => (name.as_str().unwrap_or_default().into(), Map::new()),
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&spelling(self).0)?;
        self.name().map_or(Ok(()), |name| write!(f, " `{name}`"))
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rounds {
            writeln!(f, "round weights")?;
        }
        for Symbol { name, bound } in &self.symbols {
            writeln!(f, "symbol {name} <= {bound}")?;
        }
        for (value, node) in self.iter() {
            let (name, attributes) = spelling(&node.op);
            write!(f, "%{} = {name}", value.0)?;
            for operand in &node.operands {
                write!(f, " %{}", operand.0)?;
            }
            for (key, attribute) in attributes.iter().filter(|(_, json)| !json.is_null()) {
                write!(f, " {key}={attribute}")?;
            }
            writeln!(f, " : {}", node.ty.spelled(&self.symbols))?;
        }
        for (name, value) in &self.outputs {
            writeln!(f, "output {} = %{}", json!(name), value.0)?;
        }
        Ok(())
    }
}

impl FromStr for Graph {
    type Err = GraphError;

    fn from_str(text: &str) -> Result<Self, GraphError> {
        let mut parser = Parser::default();
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let located = |reason| GraphError::new(format!("line {}", index + 1), reason);
            parser.line(&mut Cursor(line)).map_err(located)?;
        }
        Ok(parser.graph)
    }
}

/// The unread part of a line.
struct Cursor<'t>(&'t str);

impl<'t> Cursor<'t> {
    fn at_end(&mut self) -> bool {
        self.0 = self.0.trim_start();
        self.0.is_empty() || self.0.starts_with('#')
    }

    fn accept(&mut self, token: &str) -> bool {
        let rest = self.0.trim_start().strip_prefix(token);
        rest.inspect(|rest| self.0 = rest).is_some()
    }

    fn unexpected(&self, wanted: &str) -> String {
        match self.0.trim().chars().take(24).collect::<String>() {
            rest if rest.is_empty() => format!("expected {wanted} at the end of the line"),
            rest => format!("expected {wanted} at `{}`", rest.escape_debug()),
        }
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        if self.accept(token) {
            Ok(())
        } else {
            Err(self.unexpected(&format!("`{token}`")))
        }
    }

    /// Takes the characters for which `wanted` holds.
    fn take(&mut self, wanted: impl Fn(char) -> bool) -> &'t str {
        let text = self.0.trim_start();
        let taken;
        (taken, self.0) = text.split_at(text.find(|c| !wanted(c)).unwrap_or(text.len()));
        taken
    }

    fn word(&mut self) -> Result<&'t str, String> {
        match self.take(|c| c.is_alphanumeric() || c == '_' || c == '.') {
            "" => Err(self.unexpected("a name or a number")),
            word => Ok(word),
        }
    }

    fn json(&mut self) -> Result<Json, String> {
        // A number has no end mark of its own, so it is cut off first.
        let number = self.take(|c| c.is_ascii_digit() || "+-.eE".contains(c));
        if !number.is_empty() {
            return serde_json::from_str(number).map_err(|_| format!("`{number}` is not a number"));
        }
        let mut stream = serde_json::Deserializer::from_str(self.0).into_iter();
        let Some(Ok(value)) = stream.next() else {
            return Err(self.unexpected("a number, a quoted string or a list"));
        };
        self.0 = &self.0[stream.byte_offset()..];
        Ok(value)
    }
}

#[derive(Default)]
struct Parser<'t> {
    graph: Graph,
    values: HashMap<&'t str, Value>,
    verifier: Verifier,
}

impl<'t> Parser<'t> {
    fn line(&mut self, cursor: &mut Cursor<'t>) -> Result<(), String> {
        if cursor.accept("%") {
            self.node(cursor)?;
        } else if cursor.accept("symbol ") {
            self.symbol(cursor)?;
        } else if cursor.accept("output ") {
            let name = String::deserialize(cursor.json()?).map_err(|error| error.to_string())?;
            cursor.expect("=").and_then(|()| cursor.expect("%"))?;
            let value = self.value(cursor)?;
            self.verifier.output(&self.graph, &name, value)?;
            self.graph.outputs.push((name, value));
        } else if cursor.accept("round weights") {
            self.graph.rounds = true;
        } else if !cursor.at_end() {
            return Err(cursor.unexpected("`%`, `symbol` or `output`"));
        }
        if cursor.at_end() {
            Ok(())
        } else {
            Err(cursor.unexpected("the end of the line"))
        }
    }

    fn symbol(&mut self, cursor: &mut Cursor<'t>) -> Result<(), String> {
        let name = cursor.word()?.to_string();
        if self.dim(&name).is_ok() {
            return Err(format!("`{name}` already names a length"));
        }
        cursor.expect("<=")?;
        let bound = self.dim(cursor.word()?)?.bound;
        self.graph.symbols.push(Symbol { name, bound });
        Ok(())
    }

    fn node(&mut self, cursor: &mut Cursor<'t>) -> Result<(), String> {
        let label = cursor.word()?;
        cursor.expect("=")?;
        let name = cursor.word()?;
        let (mut operands, mut attributes, mut declared) = (Vec::new(), Map::new(), None);
        while declared.is_none() && !cursor.at_end() {
            if cursor.accept("%") {
                operands.push(self.value(cursor)?);
            } else if cursor.accept(":") {
                declared = Some(self.ty(cursor)?);
            } else {
                let key = cursor.word()?;
                cursor.expect("=")?;
                attributes.insert(key.into(), cursor.json()?);
            }
        }
        let spelled = if attributes.is_empty() {
            json!(name)
        } else {
            json!({ name: attributes })
        };
        let op = Op::deserialize(spelled)
            .map_err(|_| format!("`{name}` is not an op, or its attributes are wrong"))?;
        let ty = declared.map_or_else(|| self.graph.infer(&op, &operands, None), Ok)?;
        let value = Value(self.graph.nodes.len());
        self.graph.nodes.push(Node { op, operands, ty });
        if self.values.insert(label, value).is_some() {
            return Err(format!("%{label} is defined twice"));
        }
        self.verifier.node(&self.graph, value)
    }

    fn value(&self, cursor: &mut Cursor<'t>) -> Result<Value, String> {
        let label = cursor.word()?;
        self.values
            .get(label)
            .copied()
            .ok_or_else(|| format!("%{label} is not defined"))
    }

    fn ty(&self, cursor: &mut Cursor<'t>) -> Result<Type, String> {
        let (dtype, mut shape) = (cursor.word()?.parse()?, Vec::new());
        cursor.expect("[")?;
        while !cursor.accept("]") {
            if !shape.is_empty() {
                cursor.expect(",")?;
            }
            shape.push(self.dim(cursor.word()?)?);
        }
        Ok(Type { dtype, shape })
    }

    fn dim(&self, word: &str) -> Result<Dim, String> {
        let symbols = &self.graph.symbols;
        let symbol = symbols.iter().position(|symbol| symbol.name == word);
        let bound = symbol
            .map(|symbol| symbols[symbol].bound)
            .or_else(|| word.parse().ok());
        let bound = bound.ok_or_else(|| format!("`{word}` is neither a length nor a symbol"))?;
        Ok(Dim { bound, symbol })
    }
}
