import torch


@torch.no_grad()
def update_average(teacher, student, rate):
    for slow, fast in zip(teacher.parameters(), student.parameters()):
        slow.lerp_(fast, rate)
