# What `dpjax reproduce` draws. A figure has the settings of its sweep, and a plot or how the title
# starts of a figure from the experiment's summary. `values` are the paper's, where its setting is not ours; an
# experiment's own `reference` has those where it is. `takes` names settings that go to it alone.
noisyhead:
  title: Private in-context pretraining (arXiv 2504.16000)
  figures:
    - title: Excess risk in low dimension
      run: experiment=noisyhead_low_dim method=published,zero
      plot: {x: N, y: excess_risk, by: epsilon}
    - title: Excess risk in high dimension
      run: experiment=noisyhead_high_dim method=published,zero
      plot: {x: N, y: excess_risk, by: epsilon}
    - title: Early stopping
      run: experiment=noisyhead_early_stopping method=published,zero
      plot: {x: T, y: excess_risk}
    - title: One poisoned prompt
      run: experiment=noisyhead_poisoning method=published,ridge
      plot: {x: p, y: change, by: method}

attention:
  title: Private cross-attention (arXiv 2407.14717)
  notes: The paper has no experiments, and so no figure or value. This is its construction, measured.
  figures:
    - title: The error against the number of rows
      run: experiment=attention_rates method=published,tree,mean epsilon=1 D=4
      plot: {x: N, y: rmse, by: method}
      notes: Where a line is above predicting the mean, its noise leaves nothing of the attention.

memory:
  title: Private associative memory (arXiv 2610.11218)
  figures:
    - title: Switching between modes
      run: experiment=memory_mode_switch method=naive,published
      summary: Trajectories
      plot: {x: method, y: error}
      notes: In the table, the paper's is that one instance and ours is the mean, so a gap refutes nothing.
      values:
        - {method: naive, error: 1.00503}
        - {method: published, error: 0.01222}
    - title: Recall of MNIST digits
      run: experiment=memory_mnist method=published,naive,global,endpoint,clean,mean,query
      quick: T=3 epsilon=64
      summary: Decoded digits
      plot: {x: beta, y: mse, by: method}
      notes: The paper gives each method at its best setting, and so do we.
      values:
        - {method: query, mse: 8.760}
        - {method: clean, mse: 1.582947}
        - {method: published, mse: 1.582963}
        - {method: global, mse: 6.327}
        - {method: endpoint, mse: 7.871}

text:
  title: Private long-context questions (arXiv 2610.13132)
  notes: >-
    The paper's reader is a trained model of 7B parameters, and ours here are far smaller. Its values
    stand beside ours for scale, and a gap is no evidence against it.
  figures:
    - title: HotpotQA in a haystack
      run: experiment=text_hotpotqa epsilon=7,inf
      quick: L=7000,56000
      takes: [data]
      notes: The paper's baseline, which reads everything at once, has 0.4531, 0.2656, 0 and 0 at these lengths.
      plot: {x: L, y: sub_em, by: epsilon}
      values:
        - {epsilon: 7, L: 56000, sub_em: 0.7344}
        - {epsilon: 7, L: 224000, sub_em: 0.7031}
        - {epsilon: 7, L: 896000, sub_em: 0.6481}
        - {epsilon: 7, L: 1792000, sub_em: 0.5938}
    - title: Needles in a haystack
      run: experiment=text_niah epsilon=7,inf
      plot: {x: L, y: sub_em, by: epsilon}
    - title: The size of a chunk
      run: experiment=text_ablation method=chunks,memory
      quick: chunk=64,128
      plot: {x: chunk, y: sub_em, by: method}
      notes: In the paper, chunks of 5,000 to 10,000 tokens did best.
    - title: What each part adds
      run: experiment=text_policy method=chunks,clean,noisy lam=0,0.25 trials=8
      quick: trials=1 T=30
      summary: Ablation
