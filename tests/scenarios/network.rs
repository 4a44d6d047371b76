//! `--net user`, and the offloads of a card.

use crate::harness::Host::Workstation;
use crate::harness::as_ada;

/// Passt confines itself with `pivot_root`, which the kernel's first root does not allow. It also
/// wants a route, to pick the host's interface by.
fn on_a_usual_host(as_root: &str, script: &str) -> String {
    format!(
        "tunctl -t uplink > /dev/null; ip addr add 192.0.2.1/24 dev uplink; ip link set uplink up; ip route add default via 192.0.2.254
         trap 'tunctl -d uplink > /dev/null' EXIT; mkdir -p /mnt; cat > /tmp/inner <<'END OF INNER'
{}
END OF INNER
         unshare -m sh -c 'mount --rbind / /mnt; cd /mnt; mount --move . /; exec chroot . sh /tmp/inner'",
        as_ada(as_root, script)
    )
}

#[test]
#[ignore = "needs the lab"]
fn ordinary_users_guest_reaches_the_host_and_is_reached_at_a_forwarded_port() {
    let ada = Workstation.succeed(&on_a_usual_host(
        "",
        r#"head -c 3000000 /dev/urandom > data; httpd -f -p 127.0.0.1:8000 & server=$!; trap 'kill $server' EXIT
           vmm-passthrough run --kernel /lab/run/unpacked/boot/vmlinuz-* --net user,tcp=8080:8001 -- sh -c '
               httpd -p 8001 && touch serving && until test -e done; do usleep 10000; done
               wget -q -O - http://10.0.2.2:8000/data | cmp - data' & vmm=$!
           until test -e serving; do kill -0 $vmm; usleep 10000; done
           wget -q -O - http://127.0.0.1:8080/data | cmp - data; touch done; wait $vmm
           ! pidof passt || exit
           run --net user,tcp=8000 -- true || echo $?
           run --net user -- sh -c 'touch idle; sleep 1000' & vmm=$!
           until test -e idle; do kill -0 $vmm; usleep 10000; done; kill -9 $(pidof passt); wait $vmm || echo $?"#,
    ));
    assert_eq!(ada.stdout, "125\n125\n");
    assert!(ada.stderr.contains("cannot forward tcp=127.0.0.1:8000:8000: Address already in use"));
    assert!(ada.stderr.contains("error: passt has ended"));
}

#[test]
#[ignore = "needs the lab"]
fn guest_asks_a_name_server_on_the_hosts_loopback_interface() {
    let resolve_as_systemd_does = r#"echo 'nameserver 127.0.0.53' > /etc/resolv.conf; mkfifo /home/ada/listening
        python3.13 -c 'if 1:
            import socket
            server = socket.socket(type=socket.SOCK_DGRAM); server.bind(("127.0.0.53", 53)); print(flush=True)
            query, client = server.recvfrom(512)
            header, answer = bytes.fromhex("8180 0001 0001 0000 0000"), bytes.fromhex("c00c 0001 0001 00000001 0004 c0000207")
            server.sendto(query[:2] + header + query[12:] + answer, client)' > /home/ada/listening &
        read -r _ < /home/ada/listening"#;
    let ask = "run --net user -- nslookup -type=a host.example";
    let script = on_a_usual_host(resolve_as_systemd_does, ask);
    let ada = Workstation.succeed(&format!("trap 'rm /etc/resolv.conf' EXIT; ({script})"));
    assert!(ada.stdout.contains("10.0.2.3") && ada.stdout.contains("Address: 192.0.2.7"));
}

#[test]
#[ignore = "needs the lab"]
fn segments_cross_a_tap_whole_in_both_directions() {
    const SIZE: u64 = 3_000_000;
    let host = Workstation.succeed(&format!(
        r#"tunctl -t tap0 > /dev/null; ip addr add 10.0.0.1/24 dev tap0; ip link set tap0 up
           cd $(mktemp -d); head -c {SIZE} /dev/urandom > data; httpd -f -p 80 & server=$!
           trap 'kill $server; tunctl -d tap0 > /dev/null; rm -r $PWD' EXIT
           nc -l -p 81 -e dd of=sent status=none & receiver=$!
           vmm-passthrough run --kernel /lab/run/vmlinux --net tap=tap0 -- sh -c '
               ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up
               frames() {{ cat /sys/class/net/eth0/statistics/$1_packets; }}
               wget -q -O /tmp/data http://10.0.0.1/data; echo received=$(frames rx); before=$(frames tx)
               nc 10.0.0.1 81 -e dd if=/tmp/data bs=1M status=none; until cmp -s data sent; do usleep 10000; done
               echo sent=$(($(frames tx) - before))' && wait $receiver"#
    ));
    // Without the offloads a frame carries at most 1,460 bytes.
    assert!(host.figure("received") < SIZE / 1460 / 2 && host.figure("sent") < SIZE / 1460 / 2);
}
