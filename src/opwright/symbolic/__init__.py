"""Sizes that stand for many values, so that one plan serves arrays of many shapes.

The code that traces and plans is written for plain integers, and runs unchanged on a `Size`. Arithmetic builds an
expression. A comparison is answered from the sizes of the present call, and leaves a guard. Any call that passes all
the guards would have taken the same path through that code, and so would have got the same plan.
"""
