"""The functions of the Array API standard that are no op of ours. They make `opwright` a namespace of that standard."""
