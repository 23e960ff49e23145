//! Turns texts into vectors.

use crate::engine;
use crate::ir::Bucket;
use crate::ir::language::{self, Limits, PAGE};
use crate::models::Model;
use crate::models::embedding::{Embedding, LAST};
use crate::{Context, Error, Loader, Options, Result};

/// The most texts in a step.
const SEQUENCES: usize = 64;
/// The tokens of a step, unless a text has more.
const TOKENS: usize = 512;
/// Those of an encoder's step on a GPU, which so narrow a model does not fill with fewer.
const MANY_TOKENS: usize = 4096;

/// Runs an embedding model on batches of texts.
///
/// ```no_run
/// use tensorkiln::{Embedder, Loader, engine::Tokenizer, models::Model};
///
/// let model = Model::open("sentence-transformers/all-MiniLM-L6-v2")?;
/// let tokenizer = Tokenizer::new(model.text()?.expect("it has a tokenizer"))?;
/// let mut embedder = Embedder::load(&Loader::default(), &model, model.context())?;
/// let vectors = embedder.embed(&[tokenizer.encode("A kiln fires clay.", true)?])?;
/// assert_eq!(vectors[0].len(), embedder.width());
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Debug)]
pub struct Embedder {
    /// How hidden states become vectors. At first, the model's own way.
    pub embedding: Embedding,
    context: Context,
    limits: Limits,
    /// The most tokens that are put into a step.
    step: usize,
    vocabulary: usize,
}

impl Embedder {
    /// Compiles `model` for texts of up to `context` tokens.
    pub fn load(loader: &Loader, model: &Model, context: usize) -> Result<Self> {
        let usual = context.max(TOKENS);
        let tokens = if model.generates() || loader.resolve()?.0.gpus.is_empty() {
            usual
        } else {
            usual.max(MANY_TOKENS)
        };
        let limits = Limits {
            tokens,
            sequences: SEQUENCES,
            outputs: 1,
            context,
            pages: tokens / PAGE + SEQUENCES,
        };
        let bucket = |tokens: usize| Bucket(vec![tokens, tokens.min(SEQUENCES), 1]);
        let mut buckets = Vec::from([16, 128, usual, tokens].map(bucket));
        buckets.dedup();
        let options = Options {
            buckets,
            ..Options::default()
        };
        let graph = model.embedding_graph(&limits)?;
        let embedding = model.embedding()?;
        let executable = loader.load_graph(&graph, model, &options)?;
        // A GPU that fails to load leaves the model to the CPU.
        let on_cpu = executable.plan().target.gpus.is_empty();
        Ok(Embedder {
            embedding,
            context: executable.context()?,
            step: if on_cpu { usual } else { tokens },
            limits,
            vocabulary: model.vocabulary(),
        })
    }

    /// The length of a vector.
    pub fn width(&self) -> usize {
        self.context.plan().outputs[0].ty.shape[1].bound
    }

    /// Refuses a text that is empty, too long, or not of this model's tokens.
    pub fn check(&self, text: &[u32]) -> Result<()> {
        let (tokens, context) = (text.len(), self.limits.context);
        if tokens > context {
            return Err(engine::Error::TooLong { tokens, context }.into());
        }
        let reason = match text.iter().max() {
            None => "the text has no tokens".into(),
            Some(&id) if (id as usize) < self.vocabulary => return Ok(()),
            Some(id) => format!("the token {id} is outside the vocabulary"),
        };
        Err(Error::Request(reason))
    }

    /// The vector of each text. Without pooling, it is those of the text's tokens, end to end.
    pub fn embed(&mut self, mut texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>> {
        texts.iter().try_for_each(|text| self.check(text))?;
        let (mut vectors, width) = (Vec::with_capacity(texts.len()), self.width());
        while !texts.is_empty() {
            let mut tokens = 0;
            let fits = |text: &&Vec<u32>| {
                tokens += text.len();
                tokens <= self.step
            };
            let step;
            (step, texts) = texts.split_at(texts.iter().take(SEQUENCES).take_while(fits).count());
            self.run(step)?;
            let mut rest = self.context.output::<f32>(0);
            for text in step {
                let hidden;
                (hidden, rest) = rest.split_at(text.len() * width);
                vectors.push(self.embedding.pool(hidden, width));
            }
        }
        Ok(vectors)
    }

    fn run(&mut self, texts: &[Vec<u32>]) -> Result<()> {
        let each = |value: &dyn Fn(usize, usize) -> usize| -> Vec<usize> {
            let text = |text: usize| (0..texts[text].len()).map(move |at| value(text, at));
            (0..texts.len()).flat_map(text).collect()
        };
        let (mut pages, mut first) = (Vec::new(), 0);
        for text in texts {
            let (count, row) = (
                text.len().div_ceil(PAGE),
                self.limits.context.div_ceil(PAGE),
            );
            pages.extend((0..row).map(|page| first + page.min(count - 1)));
            first += count;
        }
        for (name, values) in [
            (language::TOKENS, each(&|text, at| texts[text][at] as usize)),
            (language::POSITIONS, each(&|_, at| at)),
            (language::SEQUENCES, each(&|text, _| text)),
            (language::PAGES, pages),
            (LAST, each(&|text, _| texts[text].len() - 1)),
        ] {
            let ports = &self.context.plan().inputs;
            // A causal model has no `last`.
            if let Some(port) = ports.iter().position(|port| port.name == name) {
                let input = self.context.input_mut::<i32>(port).iter_mut();
                input.zip(values).for_each(|(to, from)| *to = from as i32);
            }
        }
        let tokens = texts.iter().map(Vec::len).sum();
        Ok(self.context.run(&[tokens, texts.len(), 1])?)
    }
}
