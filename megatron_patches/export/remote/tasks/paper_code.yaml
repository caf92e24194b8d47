# EvalPlus. These tasks run the code that the model writes. The harness has no MultiPL-E.
group: paper_code
task:
  - {task: humaneval_plus, num_fewshot: 0}
  - task: mbpp_plus
    num_fewshot: 0
    # The harness stops only at [DONE], which a model learns from the examples that are left out here.
    generation_kwargs:
      until: ["[DONE]", "[END]", "\nassert", "\nprint", "\nif __name__", "\nYou are"]
      do_sample: false
metadata: {version: 1}
