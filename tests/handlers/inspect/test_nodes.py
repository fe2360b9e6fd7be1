import numpy as np
import pytest

from tests.handlers.viewer import Viewer, add, new_run
from tfdbg_cli.trace.model import Alias, Node, Phase


@pytest.fixture(params=["run-start", "run-end"])
def diamond(request):
    run = new_run({"x": np.ones(2)}, {"w": np.ones(2)})
    wiring = {"top": ["x", "w"], "left": ["top_out"], "right": ["top_out"], "join": ["left_out", "right_out"]}
    run.graph.nodes = [
        Node(name, name.title(), inputs=inputs, outputs=[f"{name}_out"], attributes={"axis": -1})
        for name, inputs in wiring.items()
    ]
    run.finished = request.param == "run-end"
    for node in run.graph.nodes if run.finished else ():
        add(run, node.outputs[0], np.ones(2), node.inputs, node=node)
    return Viewer(run)


def tree(viewer, line):
    return " ".join(f"{row['depth']}:{row['node'] or row['tensor']}" for row in viewer.data(line))


def test_node_info_shows_both_sides(diamond):
    data = diamond.data("ni top_out")
    assert (data["op"], data["inputs"], data["readers"]) == ("Top", ["x", "w"], ["left", "right"])
    assert "axis = -1" in diamond.text("ni top -a")
    assert diamond.data(diamond.links("ni top")["left"])["name"] == "left"
    assert diamond.data("ni w")["readers"] == ["top"]
    assert "Did you mean right?" in diamond.error("ni rigt")


def test_trees_open_each_node_once(diamond):
    assert tree(diamond, "li join") == "1:left 1:right"
    assert tree(diamond, "li join -r") == "1:left 2:top 3:x 3:w 1:right 2:top"
    assert tree(diamond, "li join -r -d 2") == "1:left 2:top 1:right 2:top"
    assert tree(diamond, "lo x -r") == "1:top 2:left 3:join 4:join_out 2:right 3:join"
    assert "Left" in diamond.text("li join -t")


def test_a_deep_ladder_of_diamonds_takes_linear_work():
    run = new_run({"t0": np.ones(1)})
    for count in range(3000):
        add(run, f"t{count + 1}", np.ones(1), [f"t{count}"] * 2)
    viewer = Viewer(run)
    assert len(viewer.data("li t3000 -d 5000")) == 6000
    assert max(row["depth"] for row in viewer.data("lo t0 -r")) == viewer.shell.settings.graph_recursion_depth
    assert max(map(len, viewer.text("li t3000 -d 100").split("\n"))) <= 80


def test_control_edges_lead_into_a_body():
    run = new_run({"condition": np.array(True)})
    inner = add(run, "inner", np.ones(1))
    add(run, "chosen", np.ones(1), ["condition"], op="If").aliases = [Alias(inner)]
    viewer = Viewer(run)
    assert tree(viewer, "li chosen") == "1:condition"
    assert tree(viewer, "li chosen -c") == "1:condition 1:make_inner"
    assert tree(viewer, "lo inner -c") == "1:make_chosen"


def test_forward_and_backward_link_to_each_other():
    run = new_run()
    output = add(run, "y", np.ones(1))
    backward = Node("y_backward", "Op", phase=Phase.BACKWARD, forward=output.producer.node)
    add(run, "y.grad", np.ones(1), node=backward).gradient_of = output
    viewer = Viewer(run)
    assert {"y_backward", "y.grad"} <= viewer.links("ni y").keys()
    assert {"make_y", "y"} <= viewer.links("ni y_backward").keys()
    assert viewer.data(viewer.links("pt y.grad")["y"])["name"] == "y"
