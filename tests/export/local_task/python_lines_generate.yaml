# The same questions, answered by generating: the way that the chain-of-thought tasks use a model.
include: python_lines.yaml
task: python_lines_generate
output_type: generate_until
doc_to_choice: null
doc_to_target: "{{choices[answer]}}"
generation_kwargs: {until: ["\n"], max_gen_toks: 4, do_sample: false}
filter_list: [{name: first-word, filter: [{function: regex, regex_pattern: '^\s*(\w+|\W+)'}, {function: take_first}]}]
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true, regexes_to_ignore: ['\s']}]
