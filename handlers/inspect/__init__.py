"""Commands that show a run's tensors and nodes, and change nothing.

Start at `tensor_list.py` for `list_tensors`, `value_page.py` for the page that `print_tensor` and `eval` share, and
`nodes.py` for `node_info`.
"""
