"""SGLang. Pointers to its source start at sglang.srt, in 1.0.1 unless they say."""
