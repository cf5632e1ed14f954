"""The procedure of each action in the table."""

from .._table.operation import Action
from . import apply, assign, casts, describe, join, outputs, reduce, update
from .procedure import Procedure

PROCEDURES: dict[str, Procedure] = {
    Action.APPLY: Procedure(),
    Action.INDEX: apply.Index(),
    Action.SPLIT: apply.Split(),
    Action.CHOOSE: apply.Choose(),
    Action.MAP: apply.Map(),
    Action.CREATE: apply.Create(),
    Action.JOIN: join.Join(),
    Action.CONVERT: casts.Convert(),
    Action.UPDATE: update.Update(),
    Action.COPY: update.Copy(),
    Action.REDESCRIBE: update.Redescribe(),
    Action.FILL_OUT: outputs.FillOut(),
    Action.ASSIGN: assign.Assign(),
    Action.REDUCE: reduce.Reduce(),
    Action.DISTANCE: reduce.Distance(),
    Action.SELECT: reduce.Select(),
    Action.EQUAL: reduce.Equal(),
    Action.CLOSE: reduce.Close(),
    Action.DESCRIBE: describe.Describe(),
    Action.AGREE: describe.Agree(),
    Action.COUNT: describe.Count(),
    Action.PERFORM: describe.Perform(),
    Action.BACKWARD: describe.Backward(),
}
