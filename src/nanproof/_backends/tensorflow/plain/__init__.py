"""Plain forms: an op's value and gradients in few TensorFlow operations, for ordinary rows.

A form takes `Steps` and the op's arguments, as two-dimensional arrays of rows. It states what it
`require`s of each row, and may give anything for a row that fails. It returns None for options that
it does not serve. An op names its form in its declaration.

Each operation is a pass over memory, and a reduction is the cheapest. So a form tests a sum, or
an extreme, rather than each entry. A NaN always reaches a sum, but XLA's maximum may pass over it.
"""
