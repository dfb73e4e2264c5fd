"""Counts the machines, cores and GPU machines of a federation with ldap3 and SPARQLWrapper."""

import json
import sys

import ldap3
from SPARQLWrapper import CSV, JSON, POST, XML, SPARQLWrapper

http, ldap, token = sys.argv[1:]
server = ldap3.Server(ldap, get_info=ldap3.ALL)
connection = ldap3.Connection(server, "cn=gridlore", token, auto_bind=True)
assert connection.server.info.naming_contexts == ["o=glue"]
figures = ["GLUE2ExecutionEnvironmentTotalInstances", "GLUE2ExecutionEnvironmentLogicalCPUs"]


def groups(condition: str) -> list[list[int]]:
    found = connection.extend.standard.paged_search(
        "o=glue", condition, attributes=figures, paged_size=17
    )
    return [[int(entry["attributes"][name][0]) for name in figures] for entry in found]


every = groups("(objectClass=GLUE2ExecutionEnvironment)")
with_gpus = sum(count for count, _ in groups("(gridloreGPUs>=1)"))
by_ldap = [sum(count for count, _ in every), sum(n * cores for n, cores in every), with_gpus]

sparql = SPARQLWrapper(f"{http}/sparql")
sparql.setCredentials("any", token)
sparql.setQuery("""PREFIX gl: <urn:gridlore:core#>
SELECT (COUNT(?m) AS ?n) (SUM(?c) AS ?cores) (SUM(IF(EXISTS { ?m gl:gpu [] }, 1, 0)) AS ?g)
WHERE { ?m a gl:Machine ; gl:cores ?c }""")
sparql.setReturnFormat(JSON)
row = sparql.queryAndConvert()["results"]["bindings"][0]
by_sparql = [int(row[name]["value"]) for name in ("n", "cores", "g")]
sparql.setMethod(POST)
sparql.setReturnFormat(CSV)
assert sparql.queryAndConvert().split()[1].decode() == ",".join(map(str, by_sparql))
sparql.setReturnFormat(XML)
assert len(sparql.queryAndConvert().getElementsByTagName("binding")) == 3
print(json.dumps([by_ldap, by_sparql]))
