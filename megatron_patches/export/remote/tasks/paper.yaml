# The paper's downstream tasks that run no generated code. The harness has no SuperGPQA.
group: paper
task:
  - {group: mmlu, num_fewshot: 5}
  - {group: mmmlu, num_fewshot: 5}
  # With chain of thought.
  - {group: mmlu_pro, num_fewshot: 5}
  - {group: minerva_math, num_fewshot: 4}
  - {task: gsm8k_cot, num_fewshot: 4}
  - {group: bbh_cot_fewshot, num_fewshot: 3}
metadata: {version: 1}
