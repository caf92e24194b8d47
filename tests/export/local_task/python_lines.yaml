# How does a line of Python go on? Sixteen model-labelled questions, to try the harness without the Hub.
# Run it from the repository's root.
task: python_lines
dataset_path: json
dataset_kwargs: {data_files: {test: tests/export/local_task/python_lines.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: choices
doc_to_target: answer
target_delimiter: ""
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
metadata: {version: 1}
