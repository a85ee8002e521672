"""The architectures that share one way of being run."""

WAV2VEC2_FAMILY = frozenset(
    {
        "data2vec-audio",
        "hubert",
        "sew",
        "sew-d",
        "unispeech",
        "unispeech-sat",
        "wav2vec2",
        "wav2vec2-conformer",
        "wavlm",
    }
)
PARAKEET_FAMILY = frozenset({"parakeet_ctc", "parakeet_rnnt", "parakeet_tdt"})
