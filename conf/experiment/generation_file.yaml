description: "Answer your questions from your records: data=FILE questions=FILE fields=... answers=..."
notes: >-
  An answer is right if it equals the file's, whatever its case. right_later is for the fields after
  the first. The store's budget covers all M questions, and notes answer any number. slots are given
  each record's label, and retrieval has no privacy. A token rule (vote, dp_rag, invisible_ink or
  your own) is given its nearest unused records for free, so its row has no guarantee.
trials: 3
grid:
  method: [notes, store, slots, retrieval, no_records]
  epsilon: 4
  M: 300
vary:
  epsilon: [1, 2, 4, 8]
  M: [100, 300, 1000]
quick:
  trials: 1
  epsilon: [2, 4]
  M: 100
baselines: [retrieval, no_records]
plots:
  - {x: epsilon, y: right, by: method, scale: semilogx}
  - {x: M, y: right, by: method, scale: semilogx}
  - {x: M, y: wrong, by: method, scale: semilogx}
