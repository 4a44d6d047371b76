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
  /api/v1/vm.create:
    put:
      operationId: create
      summary: Describe the VM. No file is opened yet
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/VmConfig"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/BadRequest"}
        "409": {$ref: "#/components/responses/Refused"}
  /api/v1/vm.boot:
    put:
      operationId: boot
      summary: Start a VM that is created or shut down
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/BadRequest"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "409": {$ref: "#/components/responses/Refused"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.reboot:
    put:
      operationId: reboot
      summary: Shut the VM down and boot it. If the boot fails, it stays shut down
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/BadRequest"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "409": {$ref: "#/components/responses/Refused"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.shutdown:
    put:
      operationId: shutdownVm
      summary: Stop the VM without asking its guest, deliver its results, and hand the PMU back
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.delete:
    put:
      operationId: delete
      summary: Shut the VM down if need be, and forget it. Having none is no mistake
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.power-button:
    put:
      operationId: powerButton
      summary: Press the guest's ACPI power button
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "404": {$ref: "#/components/responses/NoVm"}
        "405": {$ref: "#/components/responses/WrongState"}
        "409": {$ref: "#/components/responses/Refused"}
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
      summary: Totals of each disk and network card, since the VM booted or was restored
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
        "409": {$ref: "#/components/responses/Refused"}
        "500": {$ref: "#/components/responses/Failed"}
  /api/v1/vm.restore:
    put:
      operationId: restore
      summary: Make the VM from a snapshot, in a VMM that has none
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Restore"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/BadRequest"}
        "404": {$ref: "#/components/responses/HasVm"}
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
      description: The method or a field is wrong. The cause begins with the name of the field
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}
    NoVm:
      description: There is no VM
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}
    HasVm:
      description: There is a VM already
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}
    WrongState:
      description: The VM's state does not allow this. The cause names the state
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}
    Refused:
      description: Something else stands in the way, such as another VM, the host, or a measurement
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Failure"}
    Failed:
      description: The host failed. A VM that was to stop has stopped, and any other is as it was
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
        state: {type: string, enum: [Created, Running, Paused, Shutdown]}
        memory_actual_size: {type: integer, format: int64}
        pmu_provider:
          description: Who gives a booted guest the real counters, if it has them
          type: string
          nullable: true
          enum: [shim, upstream, null]
        config: {$ref: "#/components/schemas/VmConfig"}
    VmConfig:
      description: >-
        A part of Cloud Hypervisor's VmConfig, with pmu and test_devices added. Its other fields may
        be null or have their defaults, and its console may be Off or Null. Any other field is refused.
      type: object
      required: [payload]
      properties:
        cpus:
          type: object
          required: [boot_vcpus]
          properties:
            boot_vcpus: {type: integer, minimum: 1, maximum: 254, default: 1}
            max_vcpus: {type: integer, description: At least boot_vcpus. No vCPU can be added later}
            affinity:
              type: array
              items:
                type: object
                required: [vcpu, host_cpus]
                properties:
                  vcpu: {type: integer}
                  host_cpus: {type: array, items: {type: integer}}
        memory:
          type: object
          required: [size]
          properties:
            size: {type: integer, format: int64, default: 536870912, description: "Whole pages, up to 1 TiB"}
        payload:
          type: object
          properties:
            kernel: {type: string, nullable: true, description: vm.create needs it}
            initramfs: {type: string, nullable: true}
            cmdline: {type: string, description: It follows the VMM's own arguments}
        disks:
          type: array
          items:
            type: object
            required: [path]
            properties:
              path: {type: string}
              readonly: {type: boolean, default: false}
              id: {$ref: "#/components/schemas/DeviceId"}
        net:
          type: array
          items:
            type: object
            required: [tap]
            properties:
              tap: {type: string}
              mac: {type: string, nullable: true}
              id: {$ref: "#/components/schemas/DeviceId"}
        fs:
          type: array
          description: Folders that vhost-user daemons serve. A VM with one cannot be saved
          items:
            type: object
            required: [tag, socket]
            properties:
              tag: {type: string, minLength: 1, maxLength: 36}
              socket: {type: string}
              id: {$ref: "#/components/schemas/DeviceId"}
        rng:
          type: object
          nullable: true
          required: [src]
          properties:
            src: {type: string}
        serial:
          type: object
          required: [mode]
          properties:
            mode: {type: string, enum: [Tty, "Null", "Off", File, Socket], default: Tty}
            file: {type: string, nullable: true, description: Each boot empties it}
            socket: {type: string, nullable: true}
        pmu: {$ref: "#/components/schemas/Pmu"}
        test_devices: {type: boolean, default: false}
        command:
          description: Shown for a VM that runs a command of the command line
          type: object
          readOnly: true
          properties:
            copy_out: {type: array, items: {type: string}}
    DeviceId:
      type: string
      nullable: true
      pattern: "^[A-Za-z0-9_.-]{1,20}$"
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
      description: The keys of --pmu
      type: object
      properties:
        mode:
          description: >-
            passthrough is what --pmu-passthrough asks for. Once the VM has booted, this is the mode
            that it got
          type: string
          enum: ["off", emulated, mediated, deferred, direct, trusted, passthrough, auto]
          default: "off"
        scope: {type: string, enum: [guest, domain], default: guest}
        lbr:
          description: >-
            This and the next three have the defaults of --pmu. Once the VM has booted, they say
            what it got
          type: boolean
        pebs: {type: boolean}
        topdown: {type: boolean}
        offcore: {type: boolean}
        allow: {type: array, items: {type: string}, example: [cycles, r01c4]}
        deny: {type: array, items: {type: string}}
        statistics:
          description: As --stats writes them. Only vm.pmu has them
          type: object
          readOnly: true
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
