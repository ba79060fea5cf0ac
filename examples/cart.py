"""Empty a cart of what was ordered from it, by reading the order's state from the event."""

from attrs import frozen

from occurrent_saga import Context, Issue, Runner, stateless


@frozen
class Order:
    customer: str
    products: tuple[str, ...]
    from_cart: bool


@frozen
class OrderConfirmed:
    """It carries the order as it was just after the event, so no one has to look that up."""

    order_id: str
    state: Order


@frozen
class RemoveFromCart:
    product: str


def remove_ordered(event: OrderConfirmed) -> list[Issue[RemoveFromCart]]:
    order = event.state
    ordered = order.products if order.from_cart else ()
    return [Issue(RemoveFromCart(product), target=order.customer) for product in ordered]


cart = stateless("cart", commands=RemoveFromCart).on(OrderConfirmed, remove_ordered).build()


def show(command: RemoveFromCart, context: Context) -> None:
    print(f"{command} for {context.target}, of tenant {context.headers['tenant']}")


def main() -> None:
    with Runner([cart], handlers={RemoveFromCart: show}) as runner:
        for event in (
            OrderConfirmed("o-1", Order("c-7", ("tea", "honey"), from_cart=True)),
            OrderConfirmed("o-2", Order("c-7", ("kettle",), from_cart=False)),
        ):
            runner.publish(event, headers={"tenant": "north"})
        runner.run_pending()


if __name__ == "__main__":
    main()
