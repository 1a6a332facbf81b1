"""grpcio's reflection service, for tools such as grpcurl, behind the same key and limits."""

from collections.abc import Mapping

from grpc_reflection.v1alpha.reflection import SERVICE_NAME, aio
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from dfbnet.server.grpc.call import Call, Method


def with_reflection(methods: Mapping[str, Method]) -> dict[str, Method]:
    servicer = aio.ReflectionServicer({SERVICE_NAME, *(path.split("/")[1] for path in methods)})

    async def reflect(call: Call) -> None:
        requests = call.read_all(ServerReflectionRequest)
        async for reply in servicer.ServerReflectionInfo(requests, call.context):
            await call.write(reply.SerializeToString())

    method = Method(reflect, reads_stream=True, writes_stream=True)
    return {**methods, f"/{SERVICE_NAME}/ServerReflectionInfo": method}
