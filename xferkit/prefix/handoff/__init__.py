"""The hand-off of a prompt's KV from prefill to decode, with no socket, thread or clock.

Theory of operation
-------------------

The decode instance asks, and the prefill instance pushes.

    decode                                   prefill
    has the request   -- RenewClaims ------> keeps the prompt's blocks
    allocates blocks  -- BlockRequest -----> checks the model and the prompt
    posts receives    <- Accept, or Refuse - once for each step that computes more
                      <= runs of blocks ==== from rank to rank

The two requests may run at once, or prefill may have finished long before. A decode instance that
will not take the blocks says `Decline`, and blocks that nobody renews expire.

Each side is a table. `PrefillTable` has an *offer* for each of its sequences, and `DecodeTable` has
a *claim* for each of its own. A driver calls a table with an event and the time, and then takes
what has piled up in it: messages to send, and orders for the engine. Messages to one peer arrive in
order, or their sender is told that they did not.

A transfer id stands for one client's request, which may have several sequences. An offer is found
among them by its prompt's digest. Each instance renders the request itself, and a template with the
time in it gives them different prompts. Decode then finds no offer, and computes its own prompt.
"""
