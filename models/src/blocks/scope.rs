//! A model's tensors and settings, as an architecture sees them.

use std::cell::RefCell;
use std::collections::HashMap;

use tensorkiln_ir::{Builder, Graph, Tensor};

use crate::gguf::{Field, Gguf};
use crate::{Error, Result};

/// The tensors whose names start with a prefix, such as those of one layer.
#[derive(Clone)]
pub(crate) struct Scope<'s, 'g> {
    pub builder: &'g Builder,
    /// The architecture's name in GGUF.
    pub architecture: &'s str,
    pub prefix: String,
    /// The number of the layer, or 0 outside layers.
    pub layer: usize,
    gguf: &'s Gguf,
    /// The node of each weight, so that a tied one has only one.
    nodes: &'s RefCell<HashMap<String, Tensor<'g>>>,
}

impl<'s, 'g> Scope<'s, 'g> {
    /// The graph that `build` makes. It must read each tensor for which `needed` holds, since one
    /// that is left over means that the model has a feature that the graph lacks.
    pub fn graph(
        gguf: &Gguf,
        needed: impl Fn(&str) -> bool,
        build: impl FnOnce(&Scope<'_, '_>) -> Result<()>,
    ) -> Result<Graph> {
        let (builder, nodes) = (Builder::default(), RefCell::default());
        let architecture: String = gguf.metadata.require("general.architecture")?;
        let scope = Scope {
            builder: &builder,
            architecture: &architecture,
            prefix: String::new(),
            layer: 0,
            gguf,
            nodes: &nodes,
        };
        build(&scope)?;
        let spare = scope
            .numbered("blk")
            .into_iter()
            .skip(scope.depth().unwrap_or(usize::MAX));
        let spare = Vec::from_iter(spare.map(|layer| layer.prefix));
        let needed =
            |name: &str| needed(name) && !spare.iter().any(|layer| name.starts_with(layer));
        let mut names = gguf.tensors.0.keys();
        let left = names.find(|name| needed(name) && !nodes.borrow().contains_key(*name));
        let graph = Graph {
            rounds: true,
            ..builder.finish()?
        };
        left.map_or(Ok(graph), |name| {
            let what = format!("a {architecture} model with the tensor `{name}`");
            Err(Error::Unsupported(what))
        })
    }

    /// The tensors under `name`.
    pub fn within(&self, name: &str) -> Self {
        let prefix = format!("{}{name}.", self.prefix);
        Scope {
            prefix,
            ..self.clone()
        }
    }

    /// The scopes `name.0`, `name.1` and so on, for as long as they hold tensors.
    pub fn numbered(&self, name: &str) -> Vec<Self> {
        let scope = |layer| Scope {
            layer,
            ..self.within(&format!("{name}.{layer}"))
        };
        let names = || self.gguf.tensors.0.keys();
        let used = |scope: &Self| names().any(|name| name.starts_with(&scope.prefix));
        (0..Self::MAX_LAYERS).map(scope).take_while(used).collect()
    }

    const MAX_LAYERS: usize = 1024;

    /// How many layers it has, without those at the end that predict further tokens.
    pub fn depth(&self) -> Result<usize> {
        let spare = self.setting("nextn_predict_layers")?.unwrap_or(0);
        Ok(self.size("block_count")?.saturating_sub(spare))
    }

    /// Those layers, of a model in GGUF's terms.
    pub fn layers(&self) -> Result<Vec<Self>> {
        let (mut layers, expected) = (self.numbered("blk"), self.size("block_count")?);
        match layers.len() {
            found if found == expected => {
                layers.truncate(self.depth()?);
                Ok(layers)
            }
            found => Err(Error::Invalid(format!(
                "the model should have {expected} layers, but has tensors for {found}"
            ))),
        }
    }

    /// One of the architecture's settings, if it is there.
    pub fn setting<T: Field>(&self, key: &str) -> Result<Option<T>> {
        let key = format!("{}.{key}", self.architecture);
        self.gguf.metadata.get(&key)
    }

    /// One of the architecture's settings.
    pub fn require<T: Field>(&self, key: &str) -> Result<T> {
        let key = format!("{}.{key}", self.architecture);
        self.gguf.metadata.require(&key)
    }

    /// A size for this layer, from a setting that is one size or an array of them.
    pub fn size(&self, key: &str) -> Result<usize> {
        let size = match self.setting::<Vec<u32>>(key) {
            Ok(Some(sizes)) => sizes.get(self.layer).copied().unwrap_or(0),
            _ => self.require(key)?,
        };
        let invalid = || Error::Invalid(format!("the setting `{key}` is {size}"));
        let sensible = (1..=1 << 24).contains(&size);
        sensible.then_some(size as usize).ok_or_else(invalid)
    }

    /// [`size`](Self::size), or `default` if there is no such setting.
    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        match self.setting::<u32>(key) {
            Ok(None) => Ok(default),
            _ => self.size(key),
        }
    }

    /// The elements of a small tensor that shapes the graph instead of being a weight.
    pub fn values(&self, name: &str) -> Option<Vec<f32>> {
        let stored = self.gguf.tensors.0.get(name)?;
        (stored.ty.count() <= 1 << 16).then(|| stored.values())
    }

    /// Whether the module `name` has a weight.
    pub fn has(&self, name: &str) -> bool {
        let name = format!("{}{name}.weight", self.prefix);
        self.gguf.tensors.0.contains_key(&name)
    }

    /// The tensor with this full name within the scope, if there is one.
    #[track_caller]
    pub fn optional(&self, name: &str) -> Option<Tensor<'g>> {
        let name = format!("{}{name}", self.prefix);
        let ty = self.gguf.tensors.0.get(&name)?.ty.clone();
        let mut nodes = self.nodes.borrow_mut();
        let node = nodes.entry(name);
        Some(*node.or_insert_with_key(|name| self.builder.weight(name, ty)))
    }

    /// The tensor with this full name within the scope.
    #[track_caller]
    pub fn tensor(&self, name: &str) -> Tensor<'g> {
        match self.optional(name) {
            Some(tensor) => tensor,
            None => (self.builder).fail(format!("`{}{name}` is missing", self.prefix)),
        }
    }

    /// The weight of the module `name`.
    #[track_caller]
    pub fn get(&self, name: &str) -> Tensor<'g> {
        self.tensor(&format!("{name}.weight"))
    }

    /// `x` plus the bias of the module `name`, if it has one.
    #[track_caller]
    pub fn biased(&self, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        match self.optional(&format!("{name}.bias")) {
            Some(bias) => x + bias,
            None => x,
        }
    }

    /// The factor of the module `name`'s matrix, or of each of its experts, which NVFP4 files have.
    /// Their scale for 4-bit activations is not needed.
    #[track_caller]
    pub fn factor(&self, name: &str) -> Option<Tensor<'g>> {
        self.optional(&format!("{name}.input_scale"));
        self.optional(&format!("{name}.scale"))
    }

    /// A linear layer.
    #[track_caller]
    pub fn linear(&self, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        self.biased(name, self.product(name, x))
    }

    /// A linear layer without its bias.
    #[track_caller]
    pub fn product(&self, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        let y = x.matmul(self.get(name));
        self.factor(name).map_or(y, |factor| y * factor)
    }

    /// An RMS norm with its weight.
    #[track_caller]
    pub fn rms_norm(&self, name: &str, x: Tensor<'g>, epsilon: f64) -> Tensor<'g> {
        self.biased(name, x.rms_norm(epsilon) * self.get(name))
    }

    /// A layer norm with its weight and bias.
    #[track_caller]
    pub fn layer_norm(&self, name: &str, x: Tensor<'g>, epsilon: f64) -> Tensor<'g> {
        self.biased(name, x.layer_norm(epsilon) * self.get(name))
    }
}
