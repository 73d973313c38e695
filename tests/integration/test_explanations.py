"""A finding speaks of tensors, layers and networks by the names that the user's code has for them."""

import runpy

import depinplace
from programs import FIXTURES


def findings_of(project, name, **options):
    project.write("train.py", (FIXTURES / "explanations" / f"{name}.py").read_bytes())
    return project.check("train.py", **options).findings


def test_names_the_network_that_is_stepped_and_the_loss_that_needs_it(project):
    (finding,) = findings_of(project, "actor_critic")
    assert finding.tensor_name == "agent.critic[2].weight"
    assert finding.message.startswith("`agent.critic[2]` is stepped too early")
    assert "the backward pass of `actor_loss`" in finding.message


def test_names_both_layers_and_their_classes(project):
    (finding,) = findings_of(project, "layers")
    assert finding.message.startswith("The in-place layer `net.body[2]` (Dropout) overwrites")
    assert "`net.body[1]` (Sigmoid) saved" in finding.message


def test_names_a_layer_deep_in_a_network_once_the_fault_recurs(project):
    (finding,) = findings_of(project, "deep")
    assert "`net[40]` (Sigmoid) saved" in finding.message
    with depinplace.trace() as report:
        runpy.run_path("train.py")
    assert report.findings[0].message == finding.message


def test_the_class_of_an_entry_stands_for_its_name(project):
    (finding,) = findings_of(project, "layers", entry="Net", inputs=("5x3",))
    assert ".body[2]` (Dropout)" in finding.message


def test_names_the_function_that_saves_in_a_layer_of_the_user(project):
    (finding,) = findings_of(project, "own_layer")
    assert "which sigmoid in `net[1]` (Gate) saved" in finding.message


def test_a_loss_goes_by_its_name_outside_a_helper(project):
    (finding,) = findings_of(project, "update_helper")
    assert "the backward pass of `generator_loss`" in finding.message


def marked(place):
    return place.source[place.column - 1 : place.end_column - 1]


def test_marks_the_one_call_of_a_chain(project):
    (finding,) = findings_of(project, "chain")
    assert marked(finding.write) == "mul_(2)"


def test_marks_the_first_write_of_a_chain_however_it_is_laid_out(project):
    across_lines, after_a_new_tensor = findings_of(project, "long_chain")
    assert across_lines.operation == "clamp_"
    assert marked(after_a_new_tensor.write) == "sub_(1)"


def test_a_backward_call_is_marked_with_its_loss(project):
    project.write("train.py", (FIXTURES / "siblings" / "two_losses.py").read_bytes())
    (finding,) = project.check("train.py").findings
    assert marked(finding.write) == "features.sum().backward()"


def test_only_disjoint_slices_are_said_to_share_a_version_counter(project):
    beside, into = findings_of(project, "slices")
    assert "share one version counter" in beside.message
    assert "version counter" not in into.message


def test_points_at_the_append_that_keeps_a_graph(project):
    (finding,) = findings_of(project, "replay_memory")
    assert "`memory.append(...)` at train.py:11" in finding.message
    assert "history" not in finding.message


def test_points_at_the_append_of_a_record_that_keeps_a_graph(project):
    (finding,) = findings_of(project, "records")
    assert "`steps.append(...)` at train.py:13" in finding.message
    assert "empty `steps`" in finding.message


def test_points_at_the_store_into_a_dict(project):
    (finding,) = findings_of(project, "cache")
    assert "`cache[step] = ...` at train.py:10" in finding.message


def test_names_a_network_through_a_list_of_agents(project):
    (finding,) = findings_of(project, "agents")
    assert finding.tensor_name == "agents[0].actor[2].weight"
    assert finding.message.startswith("`agents[0].actor` is stepped too early")


def test_an_operator_goes_by_the_name_that_users_call(project):
    project.write("train.py", (FIXTURES / "explanations" / "agents.py").read_bytes())
    report = project.check("train.py")
    assert "linear saves `agents[0].actor[2].weight`" in str(report)
    assert report.findings[0].saved_by == "addmm"
