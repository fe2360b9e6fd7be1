from tests.analysis.audit.rules.look_alikes import cases, check


@cases(
    torch={
        "losses summed before one backward pass": """
            model = network()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(5):
                losses = [F.mse_loss(model(x), y) for x, y in batches[:4]]
                optimizer.zero_grad()
                sum(losses).backward()
                optimizer.step()
        """,
        "window of a fixed length": """
            model, recent = network(), []
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for x, y in batches:
                loss = F.mse_loss(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                recent = [*recent[-2:], loss]
        """,
    }
)
def test_graphs_that_do_not_pile_up_are_no_finding(program):
    check(program)
