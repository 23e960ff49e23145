//! How each family of byte-level BPE cuts text into words. A GGUF holds only the family's name.

/// One family.
pub struct Family {
    /// Its names in `tokenizer.ggml.pre`, with spaces between them.
    pub names: &'static str,
    /// Each cuts the pieces that the one before left, around its matches.
    pub patterns: &'static [&'static str],
    /// Whether text is composed, to Unicode's NFC, first.
    pub composed: bool,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make.
    pub whole_words: bool,
    /// Whether text starts with BOS, where the file does not say.
    pub bos: bool,
}

impl Family {
    const fn new(names: &'static str, patterns: &'static [&'static str]) -> Self {
        Family {
            names,
            patterns,
            composed: false,
            whole_words: false,
            bos: false,
        }
    }

    const fn composed(self) -> Self {
        Family {
            composed: true,
            ..self
        }
    }

    const fn whole_words(self) -> Self {
        Family {
            whole_words: true,
            ..self
        }
    }

    const fn bos(self) -> Self {
        Family { bos: true, ..self }
    }
}

/// The families that are known. Another is refused, since a guess would give wrong ids silently.
pub const FAMILIES: &[Family] = &[
    Family::new(
        "gpt-2 phi-2 jais trillion exaone4 roberta-bpe granite-docling",
        &[GPT2],
    ),
    Family::new("mpt olmo modern-bert", &[GPT2]).composed(),
    Family::new(
        "smollm starcoder refact codeshell exaone minerva-7b",
        &[DIGIT, GPT2],
    ),
    Family::new("command-r", &[DIGIT, GPT2]).composed(),
    Family::new(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2",
        &[LLAMA3],
    )
    .whole_words()
    .bos(),
    Family::new("glm4 glm5", &[LLAMA3]).whole_words(),
    Family::new("dbrx smaug-bpe chatglm-bpe", &[LLAMA3]),
    Family::new("qwen2 deepseek-r1-qwen megrez", &[QWEN2]).composed(),
    Family::new("stablelm2 hunyuan grok-2 solar-open", &[QWEN2]),
    Family::new("qwen35", &[QWEN35]),
    Family::new("gpt-4o llama4", &[O200K]).whole_words(),
    Family::new("minimax-m2", &[O200K]).composed(),
    Family::new("tekken pixtral", &[TEKKEN]).whole_words().bos(),
    Family::new("kimi-k2", &[KIMI]),
    Family::new("deepseek-v3 hunyuan-dense", DEEPSEEK_V3),
    Family::new("deepseek-llm", DEEPSEEK_LLM),
    Family::new(
        "deepseek-coder",
        &["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", ASIAN, DIGIT],
    ),
    Family::new("falcon", &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"]),
    Family::new("bloom poro-chat gpt3-finnish", &[BLOOM]),
    Family::new("viking", &[BLOOM, DIGIT]),
];

// These are spelled as in the models' own files: the tokenizer has fast paths for those spellings,
// and a folder's family is found by comparing them.
pub const DIGIT: &str = r"\p{N}";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const KIMI: &str = concat!(
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
const ASIAN: &str = "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+";
const DEEPSEEK_V3: &[&str] = &[
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
    concat!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"##,
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*",
        "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
    ),
];
const DEEPSEEK_LLM: &[&str] = &[
    "[\r\n]",
    // The original lists the cased letters, but for Georgian, mathematical and some rare ones.
    concat!(
        r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}",
        r"\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]]+"
    ),
    "\\s?[!-/:-~！-／：-～‘-‟\u{3000}-。]+",
    r"\s+$",
    ASIAN,
    DIGIT,
];
