"""Two ggml RPC servers on the loopback interface, each with the plugin, give the hash of one local device."""

import random
import socket
import subprocess
import sys
import time
import unittest

import support

from placing import draw, place
from probing import faults, probe
from serving import PATIENCE
from toolkit import process
from toolkit.setup import host

CLIENT = support.BUILD / "liblockstep-rpc-client.so"
DRAWS = 8

# What rpc-server does, for a host that has only the libraries.
SERVER = """
import ctypes, os, sys
library, plugin, device, endpoint = map(os.fsencode, sys.argv[1:])
ggml = ctypes.CDLL(os.fsdecode(library))
ggml.ggml_backend_load(plugin)
ggml.ggml_backend_dev_by_name.restype = ctypes.c_void_p
devices = (ctypes.c_void_p * 1)(ggml.ggml_backend_dev_by_name(device))
one = ctypes.c_size_t(1)
assert devices[0]
ggml.ggml_backend_rpc_start_server(endpoint, None, one, one, devices)
"""


def is_listening(port):
    """Looks the port up, and does not connect to it."""
    with open("/proc/net/tcp") as table:
        return any(row.split()[1].endswith(f":{port:04X}") and row.split()[3] == "0A" for row in table)


class TwoServers(unittest.TestCase):
    def setUp(self):
        self.host = support.newest_host()
        if not (self.host / "lib/libggml-rpc.so").exists():
            self.skipTest("the newest host was built without RPC")

    def start(self, device):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        endpoint = f"127.0.0.1:{port}"
        argv = [sys.executable, "-c", SERVER, self.host / "lib/libggml.so", support.PLUGIN, device, endpoint]
        log = support.scratch(self) / "log"
        with log.open("w") as file:
            server = subprocess.Popen(argv, env=process.clean_environment(), stdout=file, stderr=file)
        self.addCleanup(server.wait)
        self.addCleanup(server.kill)
        deadline = time.monotonic() + PATIENCE
        while not is_listening(port):
            self.assertTrue(server.poll() is None and time.monotonic() < deadline, log.read_text())
            time.sleep(0.05)
        return endpoint

    def remote(self, model, *devices):
        env = {"RPC_SERVERS": ",".join(map(self.start, devices))}
        return probe(model, "--host", self.host, "--plugin", CLIENT, "--device", "RPC0,RPC1", env=env)

    def test_they_give_the_hash_of_one_device(self):
        for model in (support.tiny_model("1b", "f32"), support.tiny_model("30b", "q4_k_m")):
            with self.subTest(model.name):
                local = probe(model, "--host", self.host)
                report = self.remote(model, host.DEVICE, host.DEVICE)
                self.assertEqual((faults(report), report["hash"]), ([], local["hash"]))

    def test_drawn_placements_give_one_hash(self):
        """The servers are sent copies of caches and of computed operands, but not what they are."""
        servers = " ".join(f"server={self.start(host.DEVICE)}" for _ in range(2))
        lists = ("LOCKSTEP0,RPC0", "RPC0,LOCKSTEP0", "LOCKSTEP0,RPC0,RPC1")
        for shape in ("1b", "30b", "qwen35", "deepseek"):
            generator = random.Random(shape)
            for setting in ("flash=1", "flash=0"):
                drawn = [draw(generator, device_lists=lists) for _ in range(DRAWS)]
                placements = [f"{setting} {each}" for each in (servers, "devices=RPC0,RPC1", *drawn)]
                results, _ = place(support.tiny_model(shape, "q8_0"), placements, "--host", self.host)
                for placement, result in zip(placements, results):
                    with self.subTest(shape, placement=placement):
                        self.assertEqual(result["hash"], results[0]["hash"])

    def test_a_server_without_the_plugin_shows(self):
        model = support.tiny_model("1b", "f32")
        local = probe(model, "--host", self.host)
        self.assertNotEqual(self.remote(model, host.DEVICE, "CPU")["hash"], local["hash"])
