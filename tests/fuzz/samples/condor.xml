<?xml version="1.0"?><classads><c><a n="MyType"><s>Machine</s></a><a n="Machine"><s>w1</s></a><a n="Cpus"><i>4</i></a><a n="Memory"><r>5.0E+2</r></a></c></classads>
