openapi: 3.0.3
info:
  title: egress
  version: "1"
  description: |
    The HTTP routes of the egress process. A route's tags name the listeners that serve it.

    An error is one line of plain text. A wrong method gets 405 with `Allow`, and every GET also takes HEAD.
    A body has at most 1 MiB and a request 10 s. A failure that a route does not list is 500.
    Case, hyphens and underscores make no difference in the name of a query parameter.
servers:
  - url: http://127.0.0.1:18080
tags:
  - name: fast-sandbox
    description: The API of the fast-sandbox profile. It has no authentication, so it listens on loopback. See api.md.
  - name: sidecar
    description: The API of the sidecar profile. See sidecar.md.
  - name: metrics
    description: The listener at METRICS_ADDR, for Prometheus and the kubelet.

paths:
  /_fastlet/v1/actions/status:
    get:
      operationId: getActionsStatus
      tags: [fast-sandbox]
      summary: Answer the Fastlet's probe
      responses:
        "200":
          description: The process is up. Read `ready`.
          content: {application/json: {schema: {$ref: "#/components/schemas/ActionsStatus"}}}
        "403": {$ref: "#/components/responses/Relayed"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_fastlet/v1/actions:
    post:
      operationId: act
      tags: [fast-sandbox]
      summary: Perform one call of Sandbox Actions v1
      parameters:
        - $ref: "#/components/parameters/DryRun"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Envelope"}}}
      responses:
        "200":
          description: The action is done, or there was nothing left to do.
          content: {application/json: {schema: {$ref: "#/components/schemas/Remarks"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {description: "POLICY_IMPORT or VAULT_IMPORT found no file.", content: {text/plain: {}}}
        "409": {description: "The fence, the network or the state does not fit, or the pod has no room for the subject or its policy.", content: {text/plain: {}}}
        "500": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /policy/{uid}:
    parameters:
      - $ref: "#/components/parameters/UID"
      - $ref: "#/components/parameters/VerifiedUID"
      - $ref: "#/components/parameters/Incarnation"
    get:
      operationId: getPolicy
      tags: [fast-sandbox]
      summary: Read a subject's policy
      responses:
        "200":
          description: The policy, without the operator's rules.
          content: {application/json: {schema: {$ref: "#/components/schemas/Revision"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {description: "X-Sandbox-Uid names another subject.", content: {text/plain: {}}}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Sealed"}
        "412": {$ref: "#/components/responses/Stale"}
        "503": {$ref: "#/components/responses/Unavailable"}
    put:
      operationId: replacePolicy
      tags: [fast-sandbox]
      summary: Replace a subject's policy
      parameters:
        - $ref: "#/components/parameters/DryRun"
        - $ref: "#/components/parameters/DropEstablished"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Replacement"}}}
      responses:
        "200":
          description: Stored and enforced, or held until the subject is active.
          content: {application/json: {schema: {$ref: "#/components/schemas/Revision"}}}
        "201":
          description: The same, and the subject had no policy.
          content: {application/json: {schema: {$ref: "#/components/schemas/Revision"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {description: "X-Sandbox-Uid names another subject.", content: {text/plain: {}}}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Sealed"}
        "412": {$ref: "#/components/responses/Stale"}
        "500": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/Unavailable"}
    delete:
      operationId: resetPolicy
      tags: [fast-sandbox]
      summary: Replace a subject's policy with default deny
      parameters:
        - $ref: "#/components/parameters/DryRun"
        - $ref: "#/components/parameters/DropEstablished"
      responses:
        "200": {$ref: "#/components/responses/DeletedWithRemarks"}
        "204": {description: Done. An active subject stays active.}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {description: "X-Sandbox-Uid names another subject.", content: {text/plain: {}}}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Sealed"}
        "412": {$ref: "#/components/responses/Stale"}
        "500": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /sandbox-configs:
    get:
      operationId: listConfigs
      tags: [fast-sandbox]
      summary: List the tenant configs
      responses:
        "200":
          description: All of them, by id.
          content: {application/json: {schema: {$ref: "#/components/schemas/ConfigList"}}}
        "403": {$ref: "#/components/responses/Relayed"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /sandbox-configs/{id}:
    parameters:
      - $ref: "#/components/parameters/ConfigID"
    get:
      operationId: getConfig
      tags: [fast-sandbox]
      summary: Read a tenant config
      responses:
        "200":
          description: The config.
          content: {application/json: {schema: {$ref: "#/components/schemas/Config"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "503": {$ref: "#/components/responses/Unavailable"}
    put:
      operationId: putConfig
      tags: [fast-sandbox]
      summary: Store a tenant config
      description: >-
        Running subjects keep the copy that they were bound with.
      parameters:
        - $ref: "#/components/parameters/DryRun"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Config"}}}
      responses:
        "200":
          description: Replaced.
          content: {application/json: {schema: {$ref: "#/components/schemas/Config"}}}
        "201":
          description: Created.
          content: {application/json: {schema: {$ref: "#/components/schemas/Config"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {$ref: "#/components/responses/Relayed"}
        "409": {description: "The config comes from the operator's rules, or the pod holds its limit of configs.", content: {text/plain: {}}}
        "500": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/Unavailable"}
    delete:
      operationId: deleteConfig
      tags: [fast-sandbox]
      summary: Delete a tenant config
      parameters:
        - $ref: "#/components/parameters/DryRun"
      responses:
        "200": {$ref: "#/components/responses/DeletedWithRemarks"}
        "204": {description: Deleted.}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {description: "The config comes from the operator's rules.", content: {text/plain: {}}}
        "500": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /policy:
    description: The fast-sandbox profile answers every method here with 308 to `/policy/`.
    get:
      operationId: getPodPolicy
      tags: [sidecar]
      summary: Read the pod's policy
      security: [{token: []}, {}]
      responses:
        "200":
          description: The policy, without the operator's rules.
          content: {application/json: {schema: {$ref: "#/components/schemas/SidecarReply"}}}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "503": {$ref: "#/components/responses/Unavailable"}
    put:
      operationId: replacePodPolicy
      tags: [sidecar]
      summary: Replace the pod's policy
      description: >-
        An empty body is default deny.
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
        - $ref: "#/components/parameters/DropEstablished"
      requestBody:
        required: false
        content: {application/json: {schema: {$ref: "#/components/schemas/Policy"}}}
      responses:
        "200":
          description: The policy is in force.
          content: {application/json: {schema: {$ref: "#/components/schemas/SidecarReply"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "413": {$ref: "#/components/responses/TooManyRules"}
        "500": {$ref: "#/components/responses/Failed"}
        "501": {$ref: "#/components/responses/NamesOnly"}
        "503": {$ref: "#/components/responses/Unavailable"}
    post:
      operationId: postPodPolicy
      tags: [sidecar]
      summary: The same as PUT
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
        - $ref: "#/components/parameters/DropEstablished"
      requestBody:
        required: false
        content: {application/json: {schema: {$ref: "#/components/schemas/Policy"}}}
      responses:
        "200":
          description: The policy is in force.
          content: {application/json: {schema: {$ref: "#/components/schemas/SidecarReply"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "413": {$ref: "#/components/responses/TooManyRules"}
        "500": {$ref: "#/components/responses/Failed"}
        "501": {$ref: "#/components/responses/NamesOnly"}
        "503": {$ref: "#/components/responses/Unavailable"}
    patch:
      operationId: prependRules
      tags: [sidecar]
      summary: Put rules ahead of the pod's
      description: >-
        Of rules with the same target and ports, the first is kept.
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
        - $ref: "#/components/parameters/DropEstablished"
      requestBody:
        required: true
        content: {application/json: {schema: {type: array, minItems: 1, items: {$ref: "#/components/schemas/Rule"}}}}
      responses:
        "200":
          description: The policy is in force.
          content: {application/json: {schema: {$ref: "#/components/schemas/SidecarReply"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "413": {$ref: "#/components/responses/TooManyRules"}
        "500": {$ref: "#/components/responses/Failed"}
        "501": {$ref: "#/components/responses/NamesOnly"}
        "503": {$ref: "#/components/responses/Unavailable"}
    delete:
      operationId: removeTargets
      tags: [sidecar]
      summary: Remove the rules that have these targets
      description: >-
        The body is a JSON list of targets that is not empty. `""` stands for the rules with only ports.
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
        - $ref: "#/components/parameters/DropEstablished"
      responses:
        "200":
          description: The policy is in force.
          content: {application/json: {schema: {$ref: "#/components/schemas/SidecarReply"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "500": {$ref: "#/components/responses/Failed"}
        "501": {$ref: "#/components/responses/NamesOnly"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/subjects:
    get:
      operationId: listSubjects
      tags: [fast-sandbox, sidecar]
      summary: List the subjects
      security: [{token: []}, {}]
      responses:
        "200":
          description: All of them, by UID.
          content: {application/json: {schema: {$ref: "#/components/schemas/SubjectList"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/subjects/{who}:
    parameters:
      - $ref: "#/components/parameters/Who"
    get:
      operationId: getSubject
      tags: [fast-sandbox, sidecar]
      summary: Show a subject with its policy and leases
      security: [{token: []}, {}]
      responses:
        "200":
          description: The subject.
          content: {application/json: {schema: {$ref: "#/components/schemas/Subject"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/subjects/{who}/quarantine:
    parameters:
      - $ref: "#/components/parameters/Who"
    put:
      operationId: quarantine
      tags: [fast-sandbox, sidecar]
      summary: Close a subject and end its flows, whatever its policy
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
      responses:
        "200":
          description: Closed until it is released.
          content: {application/json: {schema: {$ref: "#/components/schemas/Quarantine"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "500": {description: "The kernel or the disk refused. The process keeps trying.", content: {text/plain: {}}}
        "503": {$ref: "#/components/responses/Unavailable"}
    delete:
      operationId: release
      tags: [fast-sandbox, sidecar]
      summary: End a quarantine
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
      responses:
        "200":
          description: Its policy holds again, with no leases.
          content: {application/json: {schema: {$ref: "#/components/schemas/Quarantine"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "500": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/explain:
    get:
      operationId: explain
      tags: [fast-sandbox, sidecar]
      summary: Say which verdict a new flow would get, and why
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/Subject"
        - {name: target, in: query, required: true, description: "HOST, HOST:PORT or a URL. The port defaults to 443.", schema: {type: string}}
        - {name: method, in: query, description: "The request's method, for HTTP rules. A URL alone stands for GET.", schema: {type: string}}
        - {name: protocol, in: query, schema: {type: string, enum: [tcp, udp, icmp], default: tcp}}
      responses:
        "200":
          description: The verdict of each layer.
          content: {application/json: {schema: {$ref: "#/components/schemas/Explanation"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/events:
    get:
      operationId: listEvents
      tags: [fast-sandbox, sidecar]
      summary: Read the latest decisions
      security: [{token: []}, {}]
      parameters:
        - {name: subject, in: query, description: "Only this subject's, which may have gone.", schema: {type: string}}
        - {$ref: "#/components/parameters/Since"}
        - {$ref: "#/components/parameters/To"}
        - {name: denied, in: query, description: Only denials., schema: {type: boolean}}
        - {name: wouldDeny, in: query, description: "Only audit hits; with denied, both.", schema: {type: boolean}}
        - {name: after, in: query, description: The cursor of the last page., schema: {type: integer, minimum: 0}}
        - {name: tail, in: query, description: How many of the latest events to return., schema: {type: integer, minimum: 0}}
      responses:
        "200":
          description: The events that are still kept, oldest first.
          content: {application/json: {schema: {$ref: "#/components/schemas/EventPage"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/flows:
    get:
      operationId: listFlows
      tags: [fast-sandbox, sidecar]
      summary: Read who has sent how much to whom
      security: [{token: []}, {}]
      parameters:
        - {name: subject, in: query, description: "Only this subject's, which may have gone.", schema: {type: string}}
        - {$ref: "#/components/parameters/Since"}
        - {$ref: "#/components/parameters/To"}
      responses:
        "200":
          description: The flow records that are still kept, as of now.
          content: {application/json: {schema: {$ref: "#/components/schemas/FlowPage"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/find:
    get:
      operationId: findSubject
      tags: [fast-sandbox, sidecar]
      summary: Say whether a sandbox is bound here, or has left its history
      security: [{token: []}, {}]
      parameters:
        - {$ref: "#/components/parameters/Subject"}
      responses:
        "200":
          description: The UID, or else the UIDs and names that are most like the parameter.
          content: {application/json: {schema: {$ref: "#/components/schemas/Match"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/status:
    get:
      operationId: getDaemonStatus
      tags: [fast-sandbox, sidecar]
      summary: Say what the daemon enforces, and whether it is well
      security: [{token: []}, {}]
      responses:
        "200":
          description: The status, also if it has problems.
          content: {application/json: {schema: {$ref: "#/components/schemas/DaemonStatus"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/suggest:
    get:
      operationId: suggest
      tags: [fast-sandbox, sidecar]
      summary: Suggest the tightest policy that covers what a subject has used
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/Subject"
        - {name: dialect, in: query, description: The dialect of the policy., schema: {type: string, enum: [egress, allow_out], default: egress}}
        - {name: ports, in: query, description: Hold each name to the TCP ports that it was used on., schema: {type: boolean}}
        - {name: wildcards, in: query, description: Fold the names that share a parent., schema: {type: boolean}}
      responses:
        "200":
          description: The suggestion.
          content: {application/json: {schema: {$ref: "#/components/schemas/Suggestion"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/subjects/{who}/policy:
    parameters:
      - $ref: "#/components/parameters/Who"
    get:
      operationId: getSubjectPolicy
      tags: [fast-sandbox, sidecar]
      summary: Read a subject's policy, in either profile
      security: [{token: []}, {}]
      responses:
        "200":
          description: The policy and its revision.
          content: {application/json: {schema: {$ref: "#/components/schemas/SubjectPolicy"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "503": {$ref: "#/components/responses/Unavailable"}
    put:
      operationId: setSubjectPolicy
      tags: [fast-sandbox, sidecar]
      summary: Replace a subject's policy, in either profile
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
        - $ref: "#/components/parameters/DropEstablished"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Replacement"}}}
      responses:
        "200":
          description: Stored and enforced, or held until the subject is active.
          content: {application/json: {schema: {$ref: "#/components/schemas/SubjectPolicy"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {description: "Several subjects have that name, the policy is sealed, or there is no memory for it.", content: {text/plain: {}}}
        "412": {$ref: "#/components/responses/Stale"}
        "413": {$ref: "#/components/responses/TooManyRules"}
        "500": {$ref: "#/components/responses/Failed"}
        "501": {$ref: "#/components/responses/NamesOnly"}
        "503": {$ref: "#/components/responses/Unavailable"}
    patch:
      operationId: amendSubjectPolicy
      tags: [fast-sandbox, sidecar]
      summary: Allow or deny one target, and leave all else as it is
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
        - $ref: "#/components/parameters/DropEstablished"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Amendment"}}}
      responses:
        "200":
          description: Done, or there was nothing to do. Read `effect`.
          content: {application/json: {schema: {$ref: "#/components/schemas/SubjectPolicy"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {description: "Several subjects have that name, the policy is sealed, or there is no memory for it.", content: {text/plain: {}}}
        "412": {$ref: "#/components/responses/Stale"}
        "413": {$ref: "#/components/responses/TooManyRules"}
        "500": {$ref: "#/components/responses/Failed"}
        "501": {$ref: "#/components/responses/NamesOnly"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/preview:
    post:
      operationId: preview
      tags: [fast-sandbox, sidecar]
      summary: List what has been used and a policy would deny, and change nothing
      security: [{token: []}, {}]
      parameters:
        - {name: subject, in: query, description: "Only this subject. Otherwise all, those that have gone included.", schema: {type: string}}
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Replacement"}}}
      responses:
        "200":
          description: The uses that would be denied.
          content: {application/json: {schema: {$ref: "#/components/schemas/Preview"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /_egress/v1/uses:
    get:
      operationId: listUses
      tags: [fast-sandbox, sidecar]
      summary: Read what subjects have used, to judge it by other rules
      security: [{token: []}, {}]
      parameters:
        - {name: subject, in: query, description: "Only this subject. Otherwise all, those that have gone included.", schema: {type: string}}
        - {name: after, in: query, description: The `next` of the last page., schema: {type: string}}
      responses:
        "200":
          description: Some subjects, by UID.
          content: {application/json: {schema: {$ref: "#/components/schemas/HistoryPage"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "403": {$ref: "#/components/responses/Relayed"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Ambiguous"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /vault/{uid}:
    parameters:
      - $ref: "#/components/parameters/UID"
      - $ref: "#/components/parameters/VerifiedUID"
      - $ref: "#/components/parameters/Incarnation"
    get:
      operationId: getVault
      tags: [fast-sandbox]
      summary: Read a subject's vault, with its secrets
      responses:
        "200":
          description: The vault, which can be put back unchanged.
          content: {application/json: {schema: {$ref: "#/components/schemas/VaultReplacement"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {description: "X-Sandbox-Uid names another subject.", content: {text/plain: {}}}
        "404": {$ref: "#/components/responses/NoVault"}
        "409": {description: "The vault is sealed for a snapshot.", content: {text/plain: {}}}
        "412": {$ref: "#/components/responses/Stale"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
    post:
      operationId: createVault
      tags: [fast-sandbox]
      summary: Give a subject its first vault
      parameters:
        - $ref: "#/components/parameters/DryRun"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Vault"}}}
      responses:
        "201":
          description: Stored, and used from the next request on.
          content: {application/json: {schema: {$ref: "#/components/schemas/VaultState"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {description: "X-Sandbox-Uid names another subject.", content: {text/plain: {}}}
        "404": {$ref: "#/components/responses/NoVault"}
        "409": {description: "The subject has a vault, the vault is sealed, or there is no memory for it.", content: {text/plain: {}}}
        "412": {$ref: "#/components/responses/Stale"}
        "500": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
    put:
      operationId: putVault
      tags: [fast-sandbox]
      summary: Replace a subject's vault
      parameters:
        - $ref: "#/components/parameters/DryRun"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/VaultReplacement"}}}
      responses:
        "200":
          description: Stored, and used from the next request on.
          content: {application/json: {schema: {$ref: "#/components/schemas/VaultState"}}}
        "201":
          description: The same, and the subject had no vault.
          content: {application/json: {schema: {$ref: "#/components/schemas/VaultState"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {description: "X-Sandbox-Uid names another subject.", content: {text/plain: {}}}
        "404": {$ref: "#/components/responses/NoVault"}
        "409": {description: "The vault is sealed, or there is no memory for it.", content: {text/plain: {}}}
        "412": {$ref: "#/components/responses/Stale"}
        "500": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
    delete:
      operationId: deleteVault
      tags: [fast-sandbox]
      summary: Delete a subject's vault
      parameters:
        - $ref: "#/components/parameters/DryRun"
      responses:
        "200": {$ref: "#/components/responses/DeletedWithRemarks"}
        "204": {description: Deleted. The policy stays.}
        "400": {$ref: "#/components/responses/Invalid"}
        "403": {description: "X-Sandbox-Uid names another subject.", content: {text/plain: {}}}
        "404": {$ref: "#/components/responses/NoVault"}
        "409": {description: "The vault is sealed for a snapshot.", content: {text/plain: {}}}
        "412": {$ref: "#/components/responses/Stale"}
        "500": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
  /credential-vault:
    description: "`/credential-vault/_active`, which is private to OpenSandbox's egress, is always 403."
    get:
      operationId: getPodVault
      tags: [sidecar]
      summary: Read the pod's vault, without its secrets
      security: [{token: []}, {}]
      responses:
        "200":
          description: The vault.
          content: {application/json: {schema: {$ref: "#/components/schemas/VaultState"}}}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NoVault"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
    post:
      operationId: createPodVault
      tags: [sidecar]
      summary: Give the pod its vault
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Vault"}}}
      responses:
        "201":
          description: Used from the next request on.
          content: {application/json: {schema: {$ref: "#/components/schemas/VaultState"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "409": {description: "The pod has a vault, or there is no memory for it.", content: {text/plain: {}}}
        "412": {$ref: "#/components/responses/VaultForbidden"}
        "426": {$ref: "#/components/responses/VaultNeedsTLS"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
    patch:
      operationId: patchPodVault
      tags: [sidecar]
      summary: Change parts of the pod's vault
      description: >-
        Entries are deleted, then replaced, then added, and the result is validated as a whole.
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/VaultPatch"}}}
      responses:
        "200":
          description: Used from the next request on.
          content: {application/json: {schema: {$ref: "#/components/schemas/VaultState"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NoVault"}
        "409": {description: "expectedRevision is not the current revision, or there is no memory for the vault.", content: {text/plain: {}}}
        "412": {$ref: "#/components/responses/VaultForbidden"}
        "426": {$ref: "#/components/responses/VaultNeedsTLS"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
    delete:
      operationId: deletePodVault
      tags: [sidecar]
      summary: Delete the pod's vault
      security: [{token: []}, {}]
      parameters:
        - $ref: "#/components/parameters/DryRun"
      responses:
        "200": {$ref: "#/components/responses/DeletedWithRemarks"}
        "204": {description: Deleted.}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NoVault"}
        "412": {$ref: "#/components/responses/VaultForbidden"}
        "426": {$ref: "#/components/responses/VaultNeedsTLS"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
  /credential-vault/credentials:
    get:
      operationId: listPodCredentials
      tags: [sidecar]
      summary: List the vault's credentials
      security: [{token: []}, {}]
      responses:
        "200":
          description: All of them, by name.
          content: {application/json: {schema: {$ref: "#/components/schemas/CredentialList"}}}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NoVault"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
  /credential-vault/credentials/{name}:
    parameters:
      - $ref: "#/components/parameters/EntryName"
    get:
      operationId: getPodCredential
      tags: [sidecar]
      summary: Read one credential
      security: [{token: []}, {}]
      responses:
        "200":
          description: The credential, without anything secret.
          content: {application/json: {schema: {$ref: "#/components/schemas/CredentialState"}}}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NoVault"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
  /credential-vault/bindings:
    get:
      operationId: listPodBindings
      tags: [sidecar]
      summary: List the vault's bindings
      security: [{token: []}, {}]
      responses:
        "200":
          description: All of them, by name.
          content: {application/json: {schema: {$ref: "#/components/schemas/BindingList"}}}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NoVault"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
  /credential-vault/bindings/{name}:
    parameters:
      - $ref: "#/components/parameters/EntryName"
    get:
      operationId: getPodBinding
      tags: [sidecar]
      summary: Read one binding
      security: [{token: []}, {}]
      responses:
        "200":
          description: The binding, without anything secret.
          content: {application/json: {schema: {$ref: "#/components/schemas/BindingState"}}}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NoVault"}
        "503": {$ref: "#/components/responses/VaultUnavailable"}
  /healthz:
    get:
      operationId: getHealth
      tags: [fast-sandbox, sidecar, metrics]
      summary: Say whether the kernel enforces the current rules
      description: >-
        The sidecar's API answers in plain text, and wants no token here.
      responses:
        "200":
          description: The kernel enforces the current rules.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Health"}}
            text/plain: {schema: {type: string}}
        "503":
          description: The process is starting, or the tables are being rebuilt.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Health"}}
            text/plain: {schema: {type: string}}
  /readyz:
    servers: [{url: "http://127.0.0.1:18081"}]
    get:
      operationId: getReadiness
      tags: [metrics]
      summary: The same as /healthz, and under SCOPE=node the slot interface must exist
      responses:
        "200":
          description: Ready.
          content: {application/json: {schema: {$ref: "#/components/schemas/Health"}}}
        "503":
          description: Not ready.
          content: {application/json: {schema: {$ref: "#/components/schemas/Health"}}}
  /metrics:
    servers: [{url: "http://127.0.0.1:18081"}]
    get:
      operationId: getMetrics
      tags: [metrics]
      summary: Scrape the metrics
      description: >-
        At most 8 scrapes run at once, and a further one gets 503.
      responses:
        "200":
          description: Prometheus's text format.
          content: {text/plain: {schema: {type: string}}}

components:
  securitySchemes:
    token: {type: apiKey, in: header, name: OPENSANDBOX-EGRESS-AUTH, description: "The sidecar's TOKEN, if one is set."}

  parameters:
    UID: {name: uid, in: path, required: true, schema: {$ref: "#/components/schemas/UID"}}
    ConfigID: {name: id, in: path, required: true, schema: {$ref: "#/components/schemas/ConfigID"}}
    EntryName: {name: name, in: path, required: true, schema: {type: string}}
    Who: {name: who, in: path, required: true, description: "A UID, an address, a sandbox's name, or namespace/name.", schema: {type: string}}
    Subject: {name: subject, in: query, required: true, description: "A UID, an address, a sandbox's name, or namespace/name.", schema: {type: string}}
    Since: {name: since, in: query, description: "How long ago, as in 10m, 2h or 1d, or an RFC 3339 time.", schema: {type: string}}
    To: {name: to, in: query, description: "A name, a wildcard, an address or a range, with or without :port.", schema: {type: string}}
    VerifiedUID: {name: X-Sandbox-Uid, in: header, description: The UID that the Fastlet's relay has verified., schema: {type: string}}
    Incarnation: {name: X-Fast-Sandbox-Incarnation, in: header, description: Must be the subject's runtimeInstanceId., schema: {type: string}}
    DryRun: {name: dryRun, in: query, description: "Check the change, answer as if it had been made, and change nothing.", schema: {type: boolean}}
    DropEstablished: {name: dropEstablished, in: query, description: End the open flows that the new policy forbids., schema: {type: boolean}}

  responses:
    DeletedWithRemarks:
      description: As 204, but this was a dry run, or the query has an unknown parameter.
      content: {application/json: {schema: {$ref: "#/components/schemas/Remarks"}}}
    Invalid: {description: The request is malformed. The line names the field., content: {text/plain: {}}}
    Unauthorized: {description: The sidecar's token is missing or wrong., content: {text/plain: {}}}
    Relayed: {description: "The request has X-Sandbox-Uid, and a relayed request may only concern its policy or its vault.", content: {text/plain: {}}}
    NotFound: {description: "There is no such subject, policy or config.", content: {text/plain: {}}}
    Sealed: {description: The policy is sealed for a snapshot., content: {text/plain: {}}}
    Ambiguous: {description: Several subjects have that name., content: {text/plain: {}}}
    Stale: {description: The incarnation or the expected revision is not the current one., content: {text/plain: {}}}
    TooManyRules: {description: The policy would have more rules than MAX_RULES., content: {text/plain: {}}}
    Failed: {description: The kernel or the disk refused. The request may be sent again., content: {text/plain: {}}}
    NamesOnly: {description: dropEstablished needs MODE=dns+nft., content: {text/plain: {}}}
    Unavailable: {description: The process is starting or stopping., content: {text/plain: {}}}
    NoVault: {description: "There is no such subject, vault or entry.", content: {text/plain: {}}}
    VaultUnavailable:
      description: The process is starting or stopping, the stored vault cannot be read, or an https binding has no usable certificate authority.
      content: {text/plain: {}}
    VaultForbidden:
      description: A write needs TOKEN, MITMPROXY_TRANSPARENT and a MODE that filters packets, and is refused under MITMPROXY_SSL_INSECURE.
      content: {text/plain: {}}
    VaultNeedsTLS:
      description: CREDENTIAL_VAULT_REQUIRE_TLS is set, and the request came neither from loopback nor over TLS through a trusted proxy.
      content: {text/plain: {}}

  schemas:
    UID: {type: string, minLength: 1, maxLength: 128, description: "At most 128 bytes with no slash, backslash or control character; not . or .."}
    ConfigID: {type: string, pattern: "^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"}
    Action: {type: string, description: "allow or deny, in any case. Missing or empty is deny."}
    Warnings: {type: array, items: {type: string}, description: "Unknown query parameters, and rules that have no effect or may match more than was meant. Left out when there are none."}
    DryRun: {type: boolean, description: Only in the reply to a dry run.}
    Policy:
      description: In one dialect; see policies.md.
      anyOf:
        - $ref: "#/components/schemas/OpenSandboxPolicy"
        - $ref: "#/components/schemas/ListPolicy"
        - $ref: "#/components/schemas/TenantPolicy"
        - $ref: "#/components/schemas/NamedPolicy"
    OpenSandboxPolicy:
      type: object
      additionalProperties: false
      properties:
        defaultAction: {$ref: "#/components/schemas/Action"}
        egress: {type: array, nullable: true, items: {$ref: "#/components/schemas/Rule"}}
    Rule:
      type: object
      additionalProperties: false
      properties:
        action: {$ref: "#/components/schemas/Action"}
        target: {type: string, description: "An address, a CIDR, a name, *.name, or a name with one * inside its first label. Empty with ports is every address."}
        ports:
          type: array
          maxItems: 256
          uniqueItems: true
          items:
            oneOf:
              - {type: integer, minimum: 1, maximum: 65535}
              - {type: string, pattern: "^[0-9]+-[0-9]+$", example: 40000-50000}
        http:
          description: Only on an allow rule for a name. A request to that host must match one entry.
          type: array
          minItems: 1
          maxItems: 256
          items:
            type: object
            additionalProperties: false
            properties:
              methods: {type: array, minItems: 1, maxItems: 64, items: {type: string}, description: Left out is every method.}
              paths: {type: array, minItems: 1, maxItems: 1024, items: {type: string}, description: "A final * makes a prefix. Left out is every path."}
              upgrade: {type: boolean, description: These requests may also switch to a protocol such as WebSocket.}
    ListPolicy:
      type: object
      additionalProperties: false
      properties:
        allow_out: {type: array, items: {type: string}}
        deny_out: {type: array, items: {type: string}}
        allow_internet_access: {type: boolean}
    TenantPolicy:
      type: object
      additionalProperties: false
      properties:
        dns: {type: array, items: {type: string}}
        egress_ip: {type: array, items: {type: string}}
    NamedPolicy:
      type: object
      additionalProperties: false
      required: [sandbox_config_id]
      properties:
        sandbox_config_id: {$ref: "#/components/schemas/ConfigID"}
    Replacement:
      description: The policy has at most 64 KiB.
      type: object
      additionalProperties: false
      required: [policy]
      properties:
        policy: {$ref: "#/components/schemas/Policy"}
        expectedRevision: {type: integer, minimum: 0}
        revision: {type: integer, minimum: 0, description: "Unless it is 0, the same as expectedRevision."}
    Revision:
      type: object
      additionalProperties: false
      required: [revision, policy]
      properties:
        revision: {type: integer, minimum: 1}
        policy: {$ref: "#/components/schemas/Policy"}
        warnings: {$ref: "#/components/schemas/Warnings"}
        dryRun: {$ref: "#/components/schemas/DryRun"}
    Envelope:
      description: Other fields are ignored, except `owner`, which is an error.
      type: object
      required: [apiVersion, operation, sandbox, revision]
      properties:
        apiVersion: {type: string, enum: [sandbox.fast.io/actions/v1]}
        operation: {type: string, enum: [SET_BINDING, LIFECYCLE_HOOK, REMOVE_BINDING, POLICY_EXPORT, POLICY_IMPORT, VAULT_EXPORT, VAULT_IMPORT]}
        sandbox:
          type: object
          required: [uid]
          properties:
            uid: {$ref: "#/components/schemas/UID"}
            name: {type: string, maxLength: 1024}
            namespace: {type: string, maxLength: 1024}
        revision:
          description: The fence.
          type: object
          required: [runtimeInstanceId, attachmentId]
          properties:
            runtimeInstanceId: {type: string, minLength: 1, maxLength: 1024}
            attachmentId: {type: string, minLength: 1, maxLength: 1024}
        attachment:
          type: object
          properties:
            network:
              description: SET_BINDING needs ip and hostVeth, unless its input is null and its fence is the one bound.
              type: object
              properties:
                ip: {type: string, format: ipv4}
                gateway: {type: string, format: ipv4}
                privateCidr: {type: string}
                hostVeth: {type: string, maxLength: 15}
        binding:
          description: For SET_BINDING.
          type: object
          required: [input]
          properties:
            input: {type: string, nullable: true, maxLength: 65536, description: "A Policy as JSON text, or null to take the policy away."}
        hook:
          description: For LIFECYCLE_HOOK.
          type: object
          required: [name]
          properties:
            name: {type: string, enum: [sandbox.runtime-ready, sandbox.data-plane-ready]}
        snapshot:
          description: For exports and imports.
          type: object
          required: [path]
          properties:
            path: {type: string, description: "Absolute, outside the state folder, and missing or a regular file."}
            seal: {type: boolean, default: true}
    Remarks:
      type: object
      additionalProperties: false
      properties:
        warnings: {$ref: "#/components/schemas/Warnings"}
        dryRun: {$ref: "#/components/schemas/DryRun"}
    ActionsStatus:
      type: object
      additionalProperties: false
      required: [apiVersion, ready, instanceId, policyTransfer, templateStateExport]
      properties:
        apiVersion: {type: string, enum: [sandbox.fast.io/actions/v1]}
        ready: {type: boolean, description: False while the tables cannot be rebuilt.}
        instanceId: {type: string, minLength: 1, description: New at every start.}
        message: {type: string, description: Why it is not ready.}
        policyTransfer: {type: boolean}
        templateStateExport: {type: boolean}
        degradedPolicies: {type: array, maxItems: 100, items: {type: string}, description: UIDs whose stored policy could not be read.}
        vaultTransfer: {type: boolean, description: "VAULT_DIR is set, so snapshots can carry vaults."}
        degradedVaults: {type: array, maxItems: 100, items: {type: string}, description: UIDs whose stored vault could not be used.}
        mitmCaFingerprint: {$ref: "#/components/schemas/CAFingerprint"}
        mitmCaDown: {type: boolean, description: "Interception is on, and there is no usable certificate authority."}
        mitmCaError: {type: string, description: Why there is none.}
    CAFingerprint: {type: string, pattern: "^[0-9a-f]{64}$", description: The SHA-256 of the certificate authority's certificate.}
    Health:
      type: object
      additionalProperties: false
      required: [status]
      properties:
        mitmCaFingerprint: {$ref: "#/components/schemas/CAFingerprint"}
        status: {type: string, enum: [ok, policy-unhealthy]}
        message: {type: string}
    Config:
      description: At most 256 KiB.
      type: object
      additionalProperties: false
      required: [config]
      properties:
        id: {$ref: "#/components/schemas/ConfigID"}
        name: {type: string}
        description: {type: string}
        readOnly: {type: boolean, description: It comes from the operator's rules. Ignored in a request.}
        config:
          description: Other fields are kept as they are.
          type: object
          required: [network_policy]
          properties:
            network_policy: {$ref: "#/components/schemas/Policy"}
        dryRun: {$ref: "#/components/schemas/DryRun"}
        warnings: {$ref: "#/components/schemas/Warnings"}
    ConfigList:
      type: object
      additionalProperties: false
      required: [configs]
      properties:
        configs: {type: array, items: {$ref: "#/components/schemas/Config"}}
    SidecarReply:
      type: object
      additionalProperties: false
      required: [status, mode]
      properties:
        status: {type: string, enum: [ok]}
        mode: {type: string, enum: [deny_all, allow_all, enforcing]}
        enforcementMode: {type: string, enum: [dns, dns+nft, dns+nft+proxy]}
        reason: {type: string}
        policy: {$ref: "#/components/schemas/Policy"}
        droppedEstablished: {type: integer, description: About how many TCP flows ended. Only with dropEstablished.}
        warnings: {$ref: "#/components/schemas/Warnings"}
        dryRun: {$ref: "#/components/schemas/DryRun"}
    SubjectList:
      type: object
      additionalProperties: false
      required: [subjects]
      properties:
        subjects: {type: array, items: {$ref: "#/components/schemas/Subject"}}
    Subject:
      description: A list leaves out policy, warnings and leases.
      type: object
      additionalProperties: false
      required: [uid, state, address, revision, sealed, degraded, proxied, leaseCount, counters]
      properties:
        uid: {type: string}
        name: {type: string}
        namespace: {type: string}
        state: {type: string, enum: [denying, active, quarantined]}
        address: {type: string}
        device: {type: string}
        revision: {type: integer}
        sealed: {type: boolean}
        degraded: {type: boolean, description: Its stored policy could not be read.}
        proxied: {type: boolean}
        leaseCount: {type: integer}
        counters: {$ref: "#/components/schemas/Counters"}
        traffic:
          type: object
          additionalProperties: false
          required: [flows, sent, received]
          properties: {flows: {type: integer}, sent: {type: integer}, received: {type: integer}}
        policy: {$ref: "#/components/schemas/Policy"}
        warnings: {$ref: "#/components/schemas/Warnings"}
        leases: {type: array, items: {$ref: "#/components/schemas/Lease"}}
    Counters:
      type: object
      additionalProperties: false
      properties:
        lookups: {type: integer}
        deniedLookups: {type: integer}
        connections: {type: integer, description: Through the proxy.}
        deniedConnections: {type: integer}
        dropsSeen: {type: integer, description: "Samples, so fewer than the kernel dropped."}
    Lease:
      type: object
      additionalProperties: false
      required: [address, opens, expires, secondsLeft]
      properties:
        address: {type: string}
        names: {type: array, items: {type: string}}
        opens: {type: string, enum: [always, all, ports, nothing, blocked]}
        ports: {type: string, example: "80, 8000-8010"}
        expires: {type: string, format: date-time}
        secondsLeft: {type: integer}
    Quarantine:
      type: object
      additionalProperties: false
      required: [uid, state]
      properties:
        uid: {type: string}
        state: {type: string, enum: [denying, active, quarantined, absent]}
        dryRun: {$ref: "#/components/schemas/DryRun"}
        warnings: {$ref: "#/components/schemas/Warnings"}
    Explanation:
      type: object
      additionalProperties: false
      required: [host, protocol, allowed, rule, layers, paths]
      properties:
        subject: {type: string}
        host: {type: string}
        port: {type: integer}
        protocol: {type: string, enum: [tcp, udp, icmp]}
        allowed: {type: boolean}
        rule: {type: string, description: "A place such as deny.always:12 or egress[3], or a reason."}
        change: {type: string, description: What would give the opposite verdict.}
        command: {type: string, description: "An egress command that makes that edit, if one does so alone."}
        wouldDeny: {type: string, description: The audit rule that would deny an allowed flow.}
        method: {type: string, description: Of the request that HTTP rules have judged.}
        path: {type: string}
        fullName: {type: string, description: "The name that was judged, if the pod's search list has completed the host."}
        layers: {type: array, items: {$ref: "#/components/schemas/Layer"}}
        paths: {type: array, items: {$ref: "#/components/schemas/Path"}}
        notes: {type: array, items: {type: string}}
        error: {type: string, description: Why an allowed name could not be looked up.}
    Path:
      description: A group of the host's addresses that are all judged in the same way.
      type: object
      additionalProperties: false
      required: [addresses, allowed, rule, layers]
      properties:
        addresses: {type: array, items: {type: string}}
        allowed: {type: boolean}
        rule: {type: string}
        change: {type: string}
        layers: {type: array, items: {$ref: "#/components/schemas/Layer"}}
    Layer:
      type: object
      additionalProperties: false
      required: [layer, verdict, detail]
      properties:
        layer: {type: string, enum: [subject, name, address, port, lease, proxy, http]}
        verdict: {type: string, enum: [allow, deny, none]}
        rule: {type: string}
        detail: {type: string}
    EventPage:
      type: object
      additionalProperties: false
      required: [events, cursor]
      properties:
        subject: {type: string}
        events: {type: array, items: {$ref: "#/components/schemas/Event"}}
        cursor: {type: integer, description: The next request's `after`.}
        missed: {type: array, items: {type: string}, description: Subjects that had more events than are shown.}
    Event:
      type: object
      additionalProperties: false
      required: [sequence, time, kind, allowed, rule]
      properties:
        sequence: {type: integer}
        time: {type: string, format: date-time}
        kind: {type: string, enum: [lookup, connection, request, packet, flow]}
        wouldDeny: {type: string, description: The audit rule that would deny what was allowed.}
        subject: {type: string, description: Left out for an unknown source.}
        source: {type: string}
        allowed: {type: boolean}
        rule: {type: string}
        name: {type: string}
        type: {type: string, example: A}
        addresses: {type: array, items: {type: string}}
        moreAddresses: {type: integer}
        cached: {type: boolean}
        incidental: {type: boolean, description: "A denied lookup that is a search-list try or a reverse lookup. It counts as no denial."}
        searchList: {type: boolean, description: The name lies under one of the pod's search domains.}
        protocol: {type: string}
        destination: {type: string, example: "203.0.113.10:443"}
        method: {type: string}
        path: {type: string, description: "As the sandbox sent it, without the query, and cut at 256 bytes."}
        status: {type: integer, description: Of the reply that the sandbox got.}
        bindings: {type: array, items: {type: string}, description: The credential bindings that matched.}
        error: {type: string}
    FlowPage:
      type: object
      additionalProperties: false
      required: [flows]
      properties:
        flows: {type: array, maxItems: 16384, items: {$ref: "#/components/schemas/Flow"}}
        missing:
          description: The traffic whose records have made way for others. `to` does not narrow it.
          type: array
          items:
            type: object
            additionalProperties: false
            required: [subject, flows, sent, received]
            properties: {subject: {type: string}, flows: {type: integer}, sent: {type: integer}, received: {type: integer}}
    Flow:
      type: object
      additionalProperties: false
      required: [subject, name, address, port, protocol, flows, sent, received, relayed, first, last]
      properties:
        subject: {type: string}
        name: {type: string, description: Empty if no name led to the address.}
        address: {type: string}
        port: {type: integer, description: 0 for a protocol without ports.}
        protocol: {type: string, example: tcp}
        flows: {type: integer}
        sent: {type: integer, description: Bytes from the sandbox.}
        received: {type: integer, description: Bytes to the sandbox.}
        relayed: {type: boolean, description: Through the proxy.}
        first: {type: string, format: date-time}
        last: {type: string, format: date-time}
    Match:
      type: object
      additionalProperties: false
      properties:
        uid: {type: string}
        left: {type: string, format: date-time, description: "When the sandbox went, if only its history is kept."}
        similar: {type: array, items: {type: string}}
    DaemonStatus:
      type: object
      additionalProperties: false
      required: [version, profile, mode, started, digest, configsDigest, flowLog, subjects, kernelFeatures, memory, problems]
      properties:
        version: {type: string}
        profile: {type: string}
        mode: {type: string}
        started: {type: string, format: date-time}
        digest: {type: string, description: Of the operator's rules that are enforced.}
        configsDigest: {type: string, description: Of the tenant configs among the operator's rules.}
        auditDigest: {type: string, description: "Of the audit keys, if there are any."}
        flowLog: {type: boolean}
        reloadError: {type: string, description: Why the published rules are not in force.}
        subjects:
          type: object
          additionalProperties: false
          required: [total, active, denying, quarantined]
          properties: {total: {type: integer}, active: {type: integer}, denying: {type: integer}, quarantined: {type: integer}}
        kernelFeatures: {type: object, additionalProperties: {type: boolean}}
        memory:
          description: In bytes.
          type: object
          additionalProperties: false
          required: [limit, budget]
          properties:
            limit: {type: integer}
            usage: {type: integer, description: "The cgroup's working set, if it can be read."}
            budget:
              type: object
              additionalProperties:
                type: object
                additionalProperties: false
                required: [held, left]
                properties: {held: {type: integer}, left: {type: integer}}
        ca:
          type: object
          additionalProperties: false
          required: [fingerprint, expires]
          properties:
            fingerprint: {$ref: "#/components/schemas/CAFingerprint"}
            expires: {type: string, format: date-time}
        problems: {type: array, items: {type: string}, description: Empty if the daemon is well.}
        warnings: {type: array, items: {type: string}}
    Amendment:
      type: object
      additionalProperties: false
      required: [action, target]
      properties:
        action: {type: string, enum: [allow, deny]}
        target: {type: string, description: "A policy's target, perhaps with :PORT or :LOW-HIGH. IPv6 then stands in brackets."}
        expectedRevision: {type: integer, minimum: 0}
    SubjectPolicy:
      description: Only the reply to a change has more than the required fields.
      type: object
      additionalProperties: false
      required: [uid, revision, policy]
      properties:
        uid: {type: string}
        revision: {type: integer}
        policy: {$ref: "#/components/schemas/Policy"}
        previous: {$ref: "#/components/schemas/Policy"}
        droppedEstablished: {type: integer, description: About how many TCP flows ended. Only with dropEstablished.}
        dryRun: {$ref: "#/components/schemas/DryRun"}
        warnings: {$ref: "#/components/schemas/Warnings"}
        effect: {$ref: "#/components/schemas/Effect"}
    Effect:
      description: How far an amendment holds.
      type: object
      additionalProperties: false
      required: [holds]
      properties:
        holds: {type: boolean, description: False if other rules win for all of the target.}
        notes: {type: array, items: {type: string}}
        exceptions:
          description: The first ten rules that still win, each with a destination for which it does.
          type: array
          items:
            type: object
            additionalProperties: false
            required: [target, allowed, rule]
            properties:
              target: {type: string}
              allowed: {type: boolean}
              rule: {type: string}
              change: {type: string}
              command: {type: string}
    Preview:
      type: object
      additionalProperties: false
      required: [subjects, uses, denials]
      properties:
        subjects: {type: integer, description: How many were judged.}
        uses: {type: integer, description: How many of their names and flow records.}
        denials: {type: array, maxItems: 4096, items: {$ref: "#/components/schemas/Use"}}
        more: {type: integer, description: Denials that are not listed.}
        overflowed: {type: array, items: {type: string}, description: Subjects that used more than their history holds.}
    Use:
      description: A name that was looked up, or a flow record.
      type: object
      additionalProperties: false
      properties:
        subject: {type: string, description: In a Preview.}
        rule: {type: string, description: "In a Preview, what would deny it."}
        name: {type: string}
        address: {type: string, description: Left out for a lookup.}
        port: {type: integer}
        protocol: {type: string}
        relayed: {type: boolean}
        flows: {type: integer}
        nameless: {type: boolean, description: "A relay showed no name, so `name` is only that of a lookup."}
        deniedNow: {type: boolean, description: The rules in force would deny it too.}
    HistoryPage:
      type: object
      additionalProperties: false
      required: [facts, subjects]
      properties:
        facts: {type: object, description: The pod's settings and addresses that verdicts depend on.}
        next: {type: string, description: Set if there is another page.}
        subjects:
          type: array
          items:
            type: object
            additionalProperties: false
            required: [uid, uses]
            properties:
              uid: {type: string}
              policy: {$ref: "#/components/schemas/Policy"}
              uses: {type: array, items: {$ref: "#/components/schemas/Use"}}
              overflowed: {type: boolean}
    Suggestion:
      type: object
      additionalProperties: false
      required: [subject, policy, overflowed]
      properties:
        subject: {type: string}
        policy: {$ref: "#/components/schemas/Policy"}
        overflowed: {type: boolean, description: It used more than could be remembered.}
        notes: {type: array, items: {type: string}}
    Vault:
      description: At most 1 MiB. An error names the field, and never quotes a value.
      type: object
      additionalProperties: false
      properties:
        credentials: {type: array, nullable: true, items: {$ref: "#/components/schemas/Credential"}}
        bindings: {type: array, nullable: true, items: {$ref: "#/components/schemas/Binding"}}
    VaultReplacement:
      type: object
      additionalProperties: false
      properties:
        credentials: {type: array, nullable: true, items: {$ref: "#/components/schemas/Credential"}}
        bindings: {type: array, nullable: true, items: {$ref: "#/components/schemas/Binding"}}
        expectedRevision: {type: integer, description: "The write fails unless this is the current revision."}
        revision: {type: integer, description: "In a request, the same as expectedRevision."}
    VaultPatch:
      type: object
      additionalProperties: false
      properties:
        expectedRevision: {type: integer}
        credentials: {$ref: "#/components/schemas/CredentialChanges"}
        bindings: {$ref: "#/components/schemas/BindingChanges"}
    CredentialChanges:
      type: object
      additionalProperties: false
      properties:
        add: {type: array, nullable: true, items: {$ref: "#/components/schemas/Credential"}}
        replace: {type: array, nullable: true, items: {$ref: "#/components/schemas/Credential"}}
        delete: {type: array, nullable: true, items: {type: string}, description: "Names."}
    BindingChanges:
      type: object
      additionalProperties: false
      properties:
        add: {type: array, nullable: true, items: {$ref: "#/components/schemas/Binding"}}
        replace: {type: array, nullable: true, items: {$ref: "#/components/schemas/Binding"}}
        delete: {type: array, nullable: true, items: {type: string}, description: "Names."}
    Credential:
      type: object
      additionalProperties: false
      required: [name, source]
      properties:
        name: {type: string}
        source: {$ref: "#/components/schemas/CredentialSource"}
    CredentialSource:
      type: object
      additionalProperties: false
      properties:
        type: {type: string, enum: [inline, exchange], default: inline}
        value: {type: string, format: password, description: For inline.}
        endpoint: {type: string, description: "For exchange: unix:///path or https://host[:port][/prefix]."}
    Binding:
      type: object
      additionalProperties: false
      required: [name, match, auth]
      properties:
        name: {type: string}
        match: {$ref: "#/components/schemas/BindingMatch"}
        auth: {$ref: "#/components/schemas/BindingAuth"}
    BindingMatch:
      type: object
      additionalProperties: false
      required: [hosts]
      properties:
        hosts: {type: array, minItems: 1, items: {type: string}, description: "Names or *.name, which the policy must allow."}
        schemes: {type: array, nullable: true, items: {type: string}, description: "https (the default) and http."}
        methods: {type: array, nullable: true, items: {type: string}, description: "The default is GET, POST, PUT, PATCH and DELETE."}
        paths: {type: array, nullable: true, items: {type: string}, description: "A final * makes a prefix. The default is /*."}
        ports: {type: array, nullable: true, deprecated: true, items: {type: integer, enum: [80, 443]}}
    BindingAuth:
      type: object
      additionalProperties: false
      properties:
        type: {type: string, enum: [bearer, basic, apiKey, customHeaders, passthrough], description: Left out for an exchange credential.}
        credential: {type: string}
        name: {type: string, description: "The header, for apiKey."}
        headers: {type: array, nullable: true, items: {$ref: "#/components/schemas/CustomHeader"}}
        substitutions: {type: array, nullable: true, items: {$ref: "#/components/schemas/Substitution"}}
    CustomHeader:
      type: object
      additionalProperties: false
      required: [name, credential]
      properties:
        name: {type: string}
        credential: {type: string}
    Substitution:
      type: object
      additionalProperties: false
      required: [credential, placeholder, in]
      properties:
        credential: {type: string}
        placeholder: {type: string}
        in: {type: array, minItems: 1, items: {type: string}, description: "Of path, query, header and body."}
    VaultState:
      description: A vault without values, endpoints, substitutions and custom headers.
      type: object
      additionalProperties: false
      required: [revision, credentials, bindings]
      properties:
        revision: {type: integer}
        credentials: {type: array, items: {$ref: "#/components/schemas/CredentialState"}}
        bindings: {type: array, items: {$ref: "#/components/schemas/BindingState"}}
        dryRun: {$ref: "#/components/schemas/DryRun"}
        warnings: {$ref: "#/components/schemas/Warnings"}
    CredentialList:
      type: object
      additionalProperties: false
      required: [revision, credentials]
      properties:
        revision: {type: integer}
        credentials: {type: array, items: {$ref: "#/components/schemas/CredentialState"}}
    BindingList:
      type: object
      additionalProperties: false
      required: [revision, bindings]
      properties:
        revision: {type: integer}
        bindings: {type: array, items: {$ref: "#/components/schemas/BindingState"}}
    CredentialState:
      type: object
      additionalProperties: false
      required: [name, sourceType, revision]
      properties:
        name: {type: string}
        sourceType: {type: string, enum: [inline, exchange]}
        revision: {type: integer, description: The revision that added or last replaced it.}
    BindingState:
      type: object
      additionalProperties: false
      required: [name, revision, match, auth]
      properties:
        name: {type: string}
        revision: {type: integer}
        match: {$ref: "#/components/schemas/BindingMatch"}
        auth: {$ref: "#/components/schemas/BindingAuthState"}
    BindingAuthState:
      type: object
      additionalProperties: false
      properties:
        type: {type: string}
        name: {type: string, description: For apiKey.}
        credential: {type: string, description: Only for an exchange credential.}
