openapi: 3.0.3
info:
  title: vmm-passthrough
  version: "1"
  description: >-
    Served on the Unix socket of --api-socket. On any route, a request of over 64 KiB gets 413, one
    without a length 411, and one that takes over 5 s to arrive 408. Responses may gain fields.
servers:
  - url: http://localhost

paths:
  /api/v1/vmm.ping:
    get:
      operationId: ping
      summary: Whether the VMM answers
      responses:
        "200":
          description: It does
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Ping"}
  /api/v1/vmm.shutdown:
    put:
      operationId: shutdownVmm
      summary: End the VM and the VMM
      responses:
        "204": {$ref: "#/components/responses/Done"}
  /api/v1/vm.info:
    get:
      operationId: info
      summary: What the VM is made of, and its state
      responses:
        "200":
          description: The VM
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Info"}
        "404": {$ref: "#/components/responses/NoVm"}
  /api/v1/vm.counters:
    get:
      operationId: counters
      summary: Totals of each disk and network card, since this VMM began
      responses:
        "200":
          description: By device and counter
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Counters"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
  /api/v1/vm.pause:
    put:
      operationId: pause
      summary: Stop the vCPUs and devices of a running VM
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.resume:
    put:
      operationId: resume
      summary: Let a paused VM go on
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
  /api/v1/vm.shutdown:
    put:
      operationId: shutdownVm
      summary: End the VM without asking its guest. The VMM stays
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
  /api/v1/vm.nmi:
    put:
      operationId: nmi
      summary: Send every vCPU an NMI
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.snapshot:
    put:
      operationId: snapshot
      summary: Save a paused VM, which stays paused
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Snapshot"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/BadRequest"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.restore:
    put:
      operationId: restore
      summary: Make the VM from a snapshot, in a VMM that was given nothing to boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Restore"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/BadRequest"}
        "404": {$ref: "#/components/responses/HasHadVm"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.pmu:
    get:
      operationId: pmu
      summary: The PMU's mode and statistics
      responses:
        "200":
          description: The PMU
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Pmu"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
    put:
      operationId: changePmu
      summary: Change the mode, with no count lost. Asking for direct again lifts a demotion
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/PmuChange"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/BadRequest"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "409": {$ref: "#/components/responses/Refused"}
  /api/v1/vm.profile-start:
    put:
      operationId: startProfile
      summary: Begin a profile of the guest, KVM and the VMM
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Profile"}
      responses:
        "200":
          description: How it is being taken
          content:
            application/json:
              schema: {$ref: "#/components/schemas/ProfileBegun"}
        "400": {$ref: "#/components/responses/BadRequest"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "409": {$ref: "#/components/responses/Refused"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.profile-stop:
    put:
      operationId: stopProfile
      summary: End it
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "409": {$ref: "#/components/responses/Refused"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.energy-start:
    put:
      operationId: startEnergy
      summary: Begin to measure energy
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Energy"}
      responses:
        "200": {$ref: "#/components/responses/EnergyTotals"}
        "400": {$ref: "#/components/responses/BadRequest"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "409": {$ref: "#/components/responses/Refused"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.energy-stop:
    put:
      operationId: stopEnergy
      summary: End that, and give the final totals
      responses:
        "200": {$ref: "#/components/responses/EnergyTotals"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "409": {$ref: "#/components/responses/Refused"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.energy:
    get:
      operationId: energy
      summary: The totals of the slots that are settled
      responses:
        "200": {$ref: "#/components/responses/EnergyTotals"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "409": {$ref: "#/components/responses/Refused"}
        "500": {$ref: "#/components/responses/Failed"}
  /metrics:
    get:
      operationId: metrics
      summary: The same totals, for Prometheus
      responses:
        "200":
          description: Text format 0.0.4
          content:
            text/plain:
              schema: {type: string}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}

components:
  responses:
    Done:
      description: Done
    EnergyTotals:
      description: Since the measurement began
      content:
        application/json:
          schema: {$ref: "#/components/schemas/EnergyTotals"}
    BadRequest:
      description: The body or the method is wrong
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}
    NoVm:
      description: There is no VM yet
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}
    HasHadVm:
      description: This VMM has had its VM
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}
    WrongState:
      description: The VM is running, paused or shut down, and must not be
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}
    Refused:
      description: The host or the guest does not allow that mode, or a measurement is going on or is not
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}
    Failed:
      description: It failed, and the VM is as it was
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}

  schemas:
    Failure:
      description: The cause, and then any next step
      type: array
      items: {type: string}
    Ping:
      type: object
      required: [version]
      properties:
        version: {type: string}
        build_version: {type: string}
        pid: {type: integer}
        features: {type: array, items: {type: string}}
    Info:
      type: object
      required: [config, state]
      properties:
        state: {type: string, enum: [Running, Paused, Shutdown]}
        memory_actual_size: {type: integer, format: int64}
        config:
          type: object
          properties:
            cpus:
              type: object
              properties:
                boot_vcpus: {type: integer}
                max_vcpus: {type: integer}
            memory:
              type: object
              properties:
                size: {type: integer, format: int64}
            payload:
              description: As given on this VMM's command line
              type: object
              properties:
                kernel: {type: string, nullable: true}
                initramfs: {type: string, nullable: true}
                cmdline: {type: string}
            disks:
              type: array
              items:
                type: object
                properties:
                  path: {type: string}
                  readonly: {type: boolean}
            net:
              type: array
              items:
                type: object
                properties:
                  tap: {type: string}
                  mac: {type: string, nullable: true}
            rng:
              type: object
              nullable: true
              properties:
                src: {type: string}
            pmu: {$ref: "#/components/schemas/Pmu"}
    Counters:
      type: object
      additionalProperties:
        type: object
        additionalProperties: {type: integer, format: int64}
    Snapshot:
      type: object
      required: [destination_url]
      properties:
        destination_url: {type: string, example: "file:///var/lib/vm/saved"}
    Restore:
      type: object
      required: [source_url]
      properties:
        source_url: {type: string, example: "file:///var/lib/vm/saved"}
        resume: {type: boolean, default: false}
        pmu: {$ref: "#/components/schemas/PmuChange"}
    Mode:
      type: string
      enum: ["off", emulated, mediated, deferred, direct, trusted]
    Pmu:
      type: object
      required: [mode, scope, lbr]
      properties:
        mode: {$ref: "#/components/schemas/Mode"}
        scope: {type: string, enum: [guest, domain]}
        lbr: {type: boolean}
        statistics:
          description: As --stats writes them. Only vm.pmu has them
          type: object
    PmuChange:
      type: object
      required: [mode]
      additionalProperties: false
      properties:
        mode: {$ref: "#/components/schemas/Mode"}
    Delegation:
      type: string
      enum: [interpretation, full]
    Profile:
      type: object
      required: [destination_url]
      additionalProperties: false
      properties:
        destination_url: {type: string, example: "file:///tmp/vm.profile"}
        period: {type: integer, format: int64, minimum: 200000, default: 5000000}
        delegation: {$ref: "#/components/schemas/Delegation"}
    ProfileBegun:
      type: object
      properties:
        source: {type: string, enum: [pmu, timer]}
        delegation: {$ref: "#/components/schemas/Delegation"}
        notice: {type: string, nullable: true}
    Energy:
      type: object
      additionalProperties: false
      properties:
        tracer: {type: string, enum: [auto, cr3, pt], default: auto}
        out: {type: string, description: The path of a log}
        interval_ms: {type: integer, minimum: 10, maximum: 3600000, default: 1000}
        vm: {type: string}
        idle_watts: {type: number, minimum: 0, maximum: 10000}
        guest: {type: boolean, default: false, description: Whether the guest may read its total}
    EnergyTotals:
      type: object
      properties:
        vm: {type: string}
        tracer: {type: string, enum: [cr3, pt]}
        seconds: {type: number}
        joules: {type: number, description: All that was measured}
        microjoules: {type: integer, format: int64}
        has_baseline: {type: boolean}
        losses: {type: integer, description: "Runs that were dropped, or gaps in the trace"}
        consumers:
          type: array
          items:
            type: object
            required: [kind, process, joules, microjoules]
            properties:
              kind: {type: string, enum: [process, address_space, others, host, idle, unknown]}
              process: {type: string}
              pid: {type: integer}
              joules: {type: number}
              microjoules: {type: integer, format: int64}
