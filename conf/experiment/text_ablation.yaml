description: Reading the noisy text whole, truncated, by retrieval, in chunks alone, or with a memory (arXiv 2610.13132)
notes: >-
  whole answers from the whole context at once, and truncated from its first window of tokens.
  retrieved fills that window with the passages that BM25 ranks best, and is the baseline to beat. chunks
  answers from each chunk alone and takes the commonest answer. These four ask a model directly and
  greedily. Restoration's effect is sub_em against sub_em_unrestored.
  seconds is for one example. The sizes suit a 135M model on a CPU.
trials: 8
grid:
  method: [whole, truncated, retrieved, chunks, memory]
  reader: model
  L: 1024
  window: 256
  chunk: [256, 512]
  examples: 2
  memory_tokens: 48
  answer_tokens: 32
quick:
  trials: 2
  examples: 1
  L: 256
  window: 128
  chunk: 128
plots:
  - {x: chunk, y: sub_em, by: method, scale: semilogx}
  - {x: chunk, y: sub_em_unrestored, by: method, scale: semilogx}
  - {x: chunk, y: seconds, by: method, slopes: false}
