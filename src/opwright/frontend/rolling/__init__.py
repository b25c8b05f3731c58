"""Turns a plain Python `for` whose steps are alike into one loop of the graph, by tracing only a few of its steps.

| Module        | Job                                                                                    |
|---------------|----------------------------------------------------------------------------------------|
| `builtins`    | `range`, `enumerate`, `zip` and `reversed`, which hand a `for` statement over to us    |
| `rows`        | The same for iterating over a traced array                                             |
| `ranges`      | A `range` whose ends follow the counter of an outer loop                               |
| `driver`      | The iterator of that statement: when to try a step in place of all, and when to skip   |
| `sources`     | The item of any step, as a function of the counter                                     |
| `liveness`    | Which variables a step can read, and which it leaves behind                            |
| `state`       | What those variables hold, and how to put something else there                         |
| `step`        | A step that is at once a real one and a symbolic one                                   |
| `roles`       | Whether that step left things as it found them, but for new values in the same places  |
| `peeling`     | Whether the real steps before it were like it too                                      |
| `segment`     | The loop that repeats it, and the results that go back into the variables              |
| `watched`     | What stands for a list or a real array meanwhile                                       |
| `values`      | The traced numbers and arrays that a step and a loop give                              |
| `columns`     | Python's numbers over all the steps                                                    |
| `session`     | Whether a function may be rolled at all, and running it again if that has gone wrong   |
"""
