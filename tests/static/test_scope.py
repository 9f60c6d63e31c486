"""Which code is followed: only what can reach a backward, and no library that is modelled."""

from static.checking import alarms, marks, write

from gradsan._static import training_code
from gradsan._static.project import ProjectFiles


def test_a_mention_in_prose_is_no_call(tmp_path):
    program = '''
        def step(loss):
            loss.backward()

        def train(loss):
            step(loss)

        def prepare(model):
            """Use it before `step(loss)`:

            >>> for loss in losses:
            ...     step(loss)
            """
            # step(loss) comes later.
    '''
    write(tmp_path, program)
    project = ProjectFiles()
    functions, _ = training_code.find_training(project, project.source(str(tmp_path / "main.py")))
    assert [function.node.name for function in functions] == ["step", "train"]


def test_accelerate_is_modelled_even_beside_its_source(tmp_path):
    program = """
        from accelerate import Accelerator
        accelerator = Accelerator()
        net, state = nn.GRUCell(2, 2), None
        for x in loader:
            state = net(x, state)  # <- carried-state
            accelerator.backward(state.sum())
        #--- accelerate/__init__.py
        class Accelerator:
            def backward(self, loss):
                self.engine(loss)
    """
    files = write(tmp_path, program)
    assert alarms(tmp_path) == marks(files)
